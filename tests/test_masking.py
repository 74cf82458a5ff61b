"""Secrets are masked by name and by form, and ordinary settings are not. All here are made up."""

import ast
import json

import pytest
import yaml

from olympus_obs import masking
from olympus_obs.masking import is_masked, is_secret, masked, masked_source, masked_text

RANDOM = "Qm4vT8xZk2Lp9RwB7nYc3HdJ6sFa"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(masking, "_known", {})


def test_names_that_make_any_text_a_secret():
    secrets = "hf-token password api_key apiKey token --token wandb-key client_secret HF_TOKEN"
    secrets += " db.passwd db-pass gemini_key github_pat slack_webhook webhook_url dbpassword"
    secrets += " AWS_ACCESS_KEY_ID openaiApiKey2 use_auth_token"
    others = "tokenizer max-tokens pad_token sort_key keys key max_token tokens_per_step author"
    others += " two_pass key_dim password_file api_key_env auth_method patience path secret_size"
    assert [name for name in f"{secrets} {others}".split() if is_secret(name)] == secrets.split()


def test_ordinary_settings_stay():
    settings = {
        "max_tokens": 512000,
        "tokenizer": "meta-llama/Llama-2-7b-hf",
        "pad_token": "<pad>",
        "eos_token": "<|endoftext|>",
        "token": "[MASK]",
        "key": "val_top1",
        "label_key": "CrossEntropyLoss",
        "model_key": "resnet50",
        "metric_keys": ["f1", "rouge2"],
        "file_pat": "*.png",
        "pat": 5,
        "hf_text_key": "text",
        "render_pass": "depth",
        "credentials": "service.json",
        "secret_weight": 0.5,
        "use_auth_token": True,
        "api_key": None,
        "password": "",
        "pwd": "/home/me/work",
        "commit": "3f2a9c41d7be0055aa12bc34de56f7890abc1234",
        "name": "sk-learn-baseline-with-more-features",
        "cache": "hf_datasets_cache_for_experiment",
        "repo": "ssh://git@host.invalid/a/b.git",
        "url": "https://host.invalid:80/hooks/readme?key=name&page=2",
        "words": ["token", "word"],
    }
    assert masked(settings) == settings and not is_masked(masked(settings))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ({"a": [{"password": 123456}]}, {"a": [{"password": "***"}]}),
        ([("api_key", RANDOM)], [("api_key", "***")]),
        ({"acme_key": RANDOM}, {"acme_key": "***"}),
        ({"secrets": {"acme": RANDOM, "on": "yes"}}, {"secrets": {"acme": "***", "on": "yes"}}),
        ({"note": "is hunter2", "pw": "hunter2"}, {"note": "is ***", "pw": "***"}),
        ({"api_keys": ("a", "b")}, {"api_keys": ("***", "***")}),
        (["--api-key", "abc", "data", "--lr", "1"], ["--api-key", "***", "data", "--lr", "1"]),
        (
            ["--use-auth-token", "--lr", "1", "--pw=a b"],
            ["--use-auth-token", "--lr", "1", "--pw=***"],
        ),
        (["--keys", RANDOM, RANDOM[::-1], "x"], ["--keys", "***", "***", "x"]),
        (
            ["WANDB.API_KEY", "abc", "+db.password=a&b"],
            ["WANDB.API_KEY", "***", "+db.password=***"],
        ),
    ],
)
def test_values(given, kept):
    assert masked(given) == masked(kept) == kept and is_masked(kept)


@pytest.mark.parametrize(
    "text",
    [
        *(f"using «{prefix}{RANDOM}»." for prefix in ("hf_", "sk-proj-", "ghp_", "AIza", "xoxb-")),
        "id «AKIAQM4VT8XZK2LP9RWB» and «eyJhbGciOiJIUzI1.eyJzdWIiOiIx.Qm4vT8x»",
        "postgres://«me:p@ss»@db.invalid/x and redis://«me:a/b»@db.invalid:80/x",
        f"Using API key «{RANDOM}» | \x1b[1mtoken\x1b[0m | «{RANDOM[::-1]}»",
        f"https://«{RANDOM}»@host.invalid/a.git",
        f"https://hooks.host.invalid/«services/T01/B02/{RANDOM}» failed",
        f"https://host.invalid/api/webhooks/«12/{RANDOM}»",
        "https://host.invalid/a?X-Amz-Expires=60&X-Amz-Signature=«5eed0f00d5eed»&x=1",
        f"https://host.invalid/a?sv=2020&sig=«{RANDOM}%3D»",
        "Namespace(lr=0.1, api_key='«a b»', max_tokens=5)",
        '{"n": {"api_key": "«a\\"b»"}, "max_tokens": 1}',
        '"{\\"password\\": \\"«abc»\\"}"',
        "Authorization: «Bearer abc»",
        "lr=1,hf_token=«abc»,tokenizer=bpe",
        "user: bob password: «swordfish» host: x",
        "$ t.py --api-key «abc» --lr 1, ['--password', '«abc»']",
        "-----BEGIN RSA PRIVATE KEY-----\n«MIIE+a»\n«b/Q==»\n-----END RSA PRIVATE KEY-----\nloss 1",
        "step 5 | tokens: 4096000 | next token: the | key=name | secret_loss: 0.25 | pass: 3",
        "usage: t.py [--api-key API_KEY] [--password PW]. The password: it is required",
        '    Client(api_key=args.api_key, password=os.environ["X"], secret=get())',
    ],
)
def test_text(text):
    """What stands «so» is masked, and nothing else."""
    parts = text.replace("»", "«").split("«")
    kept = "***".join(parts[::2])
    assert masked_text("".join(parts)) == masked_text(kept) == kept


def test_a_known_secret_is_masked_where_it_recurs(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", RANDOM)
    monkeypatch.setenv("DB_PASSWORD", "summer2024")
    monkeypatch.setenv("SMTP_PASSWORD", "postgres")
    masking.remember_environment()
    assert masked_text("postgres with summer2024") == "postgres with ***"
    masked({"password": "correct horse", "secret": "test"})
    assert masked_text(f"x{RANDOM}y, correct horse, test loss") == "x***y, ***, test loss"


PYTHON = f'''"""Give api_key: the key. é"""
print("é", "{RANDOM}"); KEY = "{RANDOM}"  # or hf_{RANDOM[::-1]}
password: str = r"""abc
abc"""
os.environ["WANDB_API_KEY"] = b'abc'
config = {{"db": {{"passwd": "abc"}}, "key": "loss"}}
parser.add_argument("-k", "--api-key", default="abc", help="password: of the service")
hf_token = os.getenv("HF_TOKEN", "abc") or "abc"
def f(lr=1, secret="abc"): login("1a2b3c4d5e6f")
url = "mysql://me:abc@db.invalid"
'''


@pytest.mark.parametrize("start, end", [("", "\n"), ("\ufeff", "\r\n")])
def test_python_keeps_its_lines_and_its_structure(start, end):
    text = start + PYTHON.replace("\n", end)
    result = masked_source(text)
    assert not any(part in result for part in ("abc", RANDOM, RANDOM[::-1], "1a2b"))
    assert all(part in result for part in ('"loss"', "the key", "of the", '"HF_TOKEN"'))
    old, new = (
        [(type(node), getattr(node, "lineno", 0)) for node in ast.walk(ast.parse(source.encode()))]
        for source in (text, result)
    )
    assert old == new


def test_code_that_only_handles_secrets_is_left_alone():
    text = """
hf_datasets_cache_directory_name = token = "word"
api_key = os.environ["API_KEY"] or args.api_key
KEY_SOURCE, password = "OPENAI_API_KEY", input("Password: ")
headers = {"Authorization": "Bearer " + token, "x": f"api_key={key}&token={t['a']}"}
url = f"https://{user}:{password}@host.invalid"
print("*** done ***")
"""
    assert masked_source(text) == text


def test_yaml_and_json_stay_valid():
    text = f"""lr: 0.1  # api_key=abc
db:
  password: a b  # the old one
  url: "mysql://me:abc@db.invalid"
  user: me
api_keys:
- abc
- 'abc'
private_key: |
  abc
  abc
hub: hf_{RANDOM}
flow: {{password: abc, n: 1, x: [hf_{RANDOM}]}}
secrets:
  acme: {RANDOM[::-1]}
api_key: ${{oc.env:KEY}}
pad_token: <pad>
"""
    expected = yaml.safe_load(text) | {
        "db": {"password": "***", "url": "mysql://***@db.invalid", "user": "me"},
        "api_keys": ["***", "***"],
        "private_key": "***\n***\n",
        "hub": "***",
        "flow": {"password": "***", "n": 1, "x": ["***"]},
        "secrets": {"acme": "***"},
    }
    result = masked_source(text, ".yaml")
    assert yaml.safe_load(result) == expected
    assert "abc" not in result and result.count("\n") == text.count("\n")
    result = masked_source(json.dumps(yaml.safe_load(text), indent=1), ".json")
    assert json.loads(result) == expected | {"private_key": "***"}


@pytest.mark.parametrize("line", ["{}\n", "12:00:01 INFO {}\n", " '{}\\n',\n"])
@pytest.mark.parametrize("last", ["Zk2Q==", "Zk2Q"])
@pytest.mark.parametrize("kind", ["PRIVATE KEY", "OPENSSH PRIVATE KEY", "PGP PRIVATE KEY BLOCK"])
def test_a_private_key_that_comes_line_by_line(line, last, kind):
    key = [f"-----BEGIN {kind}-----", RANDOM * 2, RANDOM[::-1] * 2, last, f"-----END {kind}-----"]
    keys, after = masking.PrivateKeys(), f"commit {RANDOM} loss=1\n"
    kept = [keys.masked(line.format(each)) for each in key]
    assert kept[1:4] == [line.format("***")] * 3
    assert keys.masked(after) == after


def test_output_goes_on_after_a_key_that_never_ends():
    keys = masking.PrivateKeys()
    keys.masked("ValueError: expected -----BEGIN PRIVATE KEY-----\n")
    assert [keys.masked("epoch 1 of many\n") for _ in range(20)][-1] == "epoch 1 of many\n"


def test_a_state_loses_only_its_secrets_and_gets_the_live_ones_back():
    def state(secret, step):
        own = {"acme_key": secret, "password": secret.encode(), "db": f"pg://a:{secret}@h/{step}"}
        return {"config": own, "token": f"word{step}", "page_token": RANDOM[step:], "step": step}

    given = masking.secrets_in(state(f"a{RANDOM[::-1]}", 0))
    saved = masking.without_secrets(state(f"a{RANDOM[::-1]}", 1), given)
    assert RANDOM[::-1] not in repr(saved)
    live = state(f"b{RANDOM[::-1]}", 0)
    assert masking.with_secrets_of(live, saved) == state("", 1) | {"config": live["config"]}
