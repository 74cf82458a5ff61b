from tests.views.conftest import cli, refusal, runs, terminal  # noqa: F401
