from typing import Any

ScriptArguments = Any
