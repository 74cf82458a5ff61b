"""Reading the values in a line that a script printed.

A loop prints lines that differ only in their numbers. So the text between the numbers is read
once, into the `_Field`s that say which number has which name, and those are cached.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..runs.modes import mode_by_name

#: A line with more characters, or more numbers, is data or prose.
MAX_LINE, _MAX_NUMBERS = 2000, 256

# The digits in `f1`, `top-5`, `Top 1` and `mAP@0.5` are a part of a name.
_NUMBER = re.compile(
    r"(?=[-+.\dnNiI])(?<![\w@.])(?<![A-Za-z][-^])(?!(?<=[Tt]op )\d+ ?[^\d.])"
    r"([-+]?(?:(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|\.(?=[,)\]]))?|(?<=[ :=])\.\d+)"
    r"(?:[eE][-+]?\d+)?|(?i:nan|inf)\b))",
    re.ASCII,
)
# In a line's shape, the n-th number is the n-th character of Unicode's private use area.
_FIRST, _N = 0xE000, "[\ue000-\ue0ff]"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SPLITS = _words(
    "train training trn val vali valid validation validating validate dev eval evaluation "
    "evaluating test testing"
)
#: Metrics, besides those whose names say which direction is better.
_METRICS = _words(
    "kl kld elbo score entropy likelihood ll logp objective ce recon rec reconstruction hits hit "
    "nmi ari kappa corr correlation pearson spearman sensitivity specificity em mrr hr rmsle "
    "smape rew top accu accur success fitness distance divergence scores accs perf ece brier epe "
    "snr sdr sisnr pesq stoi meteor cider chrf pck jaccard oa rho nme hellaswag"
)
#: These are ordinary words too, as in "error 404" and "precision: 16".
_AMBIGUOUS = _words("error errors err return returns map precision cost top hit distance")
#: Loss and accuracy in Chinese, Japanese and Korean, where a name's words have no spaces.
_IN_CJK = re.compile("[损損]失|[准準正][确確解][率度]|精度|손실|정확도")
_COUNTERS = _words(
    "epoch epochs ep step steps iter iters iteration iterations itr it batch batches episode "
    "episodes round fold update updates trial"
)
#: Counts, times and sizes.
_NO_VALUES = _COUNTERS | _words(
    "time times dt eta elapsed runtime duration took speed throughput fps sps wps sec secs second "
    "seconds ms min mins minutes hours s data tot mem memory mb gb size len length shape count "
    "counter id idx index params parameters samples examples tokens tok images progress version "
    "rank v flops flos code previous prev complete completed numsteps timesteps frames "
    "elapse kteps bt"
)
_SETTINGS = _words(
    "weight weights lambda coef coeff scale alpha beta gamma eps epsilon momentum decay dropout "
    "smoothing threshold thresh tol tolerance patience clip interval freq every seed num n number "
    "factor margin temperature ratio wd warmup delta target k p epochs"
)
#: As in "best val 0.8123". Such a name alone may also be that of a split's share.
_VAGUE = SPLITS | _words("best new final highest")
#: A name begins after the last of these.
_FILLERS = _words("with and got is was a an reached achieved has have at to from")

_COUNTER = f"(?:mini-?)?(?:{'|'.join(sorted(_COUNTERS))})"
_SPLIT = f"(?:{'|'.join(sorted(SPLITS))})"
_NO_PROGRESS = re.compile(
    rf"\w(Warning|Error|Exception):|^\s*(-> |\(Pdb\))|\b[Cc]lass:? +{_N}|@\[ IoU="
)
#: With one of these, a line gives results under any name.
_HEADING = re.compile(
    rf"(?i)\b(losses|scores|metrics) *:|\b(best|highest|final) {_SPLIT} *[:=] *{_N}(?![\w/])"
)
_PAIR = rf"(?:[:=]? *|(?= ))({_N})%? ?/ ?({_N})"
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        ("\uff1a", ": "),
        # What `logging` puts in front.
        (
            r"^.*?\b(?-i:INFO|DEBUG|WARNING)\b\W*+"
            rf"([\w.]++(:[\w<>]++:{_N})?(:(?=\S)(?!.?[^\w\[])| +- ))?",
            "",
        ),
        (rf"^\W*+({_N}[-/:,. T]++){{2,}}{_N}", ""),
        (rf"(?<![\w.])[\w.]+\.py(:{_N})?", "|"),
        (r"(?<!\S)\S*\.(pt|pth|ckpt|h5|tar|pkl|bin|png|npy|safetensors)\b", "|"),
        (rf"(?<!\S)--[\w-]+[ =]{_N}|{_N}%\|[^|]*\|", "|"),
        (rf"(tensor|array|np\.float\d*)\(\[*({_N})\]*(, \w+=[^)]*)?\)", r"\2"),
        (rf"([:=] ?)\[({_N})\]", r"\1\2"),
        (rf"(?<=[a-z])( +(-|[-=>]+>) +|', |' reached )(?={_N}(?! ?[/%]\S))", ": "),
        (r"(?<![\w.])[\w.]++\(\w+=.*\)", "|"),  # The `repr` of an object with its settings.
        (rf"^[|│] +([\w/]+) +[|│] +({_N}) +[|│]$", r"\1: \2"),
        (
            rf"(?<={_N})%? \((best|avg|average|mean|std)[:=]? ?{_N}%?\)| as top {_N}|(?<={_N}) ?dB",
            "|",
        ),
        (rf"(?<={_N}) ?/ ?{_N} ?\(avg\)", "|"),
        # Two names, and then their two numbers.
        (rf"\b({_SPLIT})/({_SPLIT}) (\w+){_PAIR}", r"\1 \3: \4, \2 \3: \5"),
        (rf"\b(\w+) \(?({_SPLIT}|[DG])/({_SPLIT}|[DG])\)?{_PAIR}", r"\1_\2: \4, \1_\3: \5"),
        (rf"\b(loss)/(acc\w*){_PAIR}", r"\1: \3, \2: \4"),
        (
            rf"\b(\w+): ({_SPLIT})[:=]? ?({_N})%?[,;]? ({_SPLIT})[:=]? ?({_N})",
            r"\2 \1: \3, \4 \1: \5",
        ),
        (
            rf"\b(\w+): ({_N})%? on ({_SPLIT}),? (?:and )?({_N})%? on ({_SPLIT})\b",
            r"\3 \1: \2, \5 \1: \4",
        ),
        # Sentences.
        (r" \((\w+ )+\w+\)", ""),
        (
            rf" (at|after|in|on|for|of|@) ({_COUNTER}:? *{_N}(/{_N})?|{_N} {_COUNTER}( \w+(?=:))?)"
            r"(?= *(:|=|is))",
            "",
        ),
        (
            rf"\b(\w+)( of the \w+)? (on|over) (the )?{_N} ({_SPLIT} )?\w+(?= *(:|=|is))",
            r"\5\1",
        ),
        (r"\b(\w+) \1\b", r"\1"),
        (r" of the (network|model)\b|(?<= for) class:| *\(%\)", ""),
        (r"(?<= of| is)  +|(?<=for)  +|  +(?=is )", " "),
        (
            rf"(?<![:=] )(?<![:=(])({_N}( ?%| ?/ ?{_N})) (accuracy|correct)\b(?! *[:=]| {_N})",
            r"|\3: \1",
        ),
        (rf"(?:(?<=[-,|] )|with )({_N})%? ((\w+ )?(loss|acc|accuracy))(?=,| \||\.?$)", r"|\2: \1"),
    ]
]
_UNIT = re.compile(
    rf"[^\W\d][\w/]*| ?(?i:[mµun]?s|secs?|seconds?|mins?|minutes?|h|hours?|[kmg]i?b|\w+/s\w*|s/\w+)"
    rf"(?!\w| *[:=(]|[ _](loss|acc))|[:.\-,]{_N}|[:.\-]\d| ?(\*|-+>) ?([\w(]|{_N})"
)
_LETTERS = re.compile(r"(?<![A-Za-z\d])[A-Za-z]{1,30}+[\d@]?|" + _IN_CJK.pattern)
_AT_K = re.compile(r"(?i)(\b[a-z]{1,2}@|\brank-?)\d+$")
_FRACTION = re.compile(rf"(?: ?/ ?| (?:out )?of )({_N})")
_WORD = r"(?:[^\W_]|@)(?:[\w@]|[-./:^](?=\d)|[-./](?=[^\W\d])|\([\w()]+\))*+\.?"
_NAME = re.compile(
    rf"(?<![\w@])(?P<words>{_WORD}(?: (?:{_WORD}|\(\w+\))){{0,7}}?)"
    r"""(?:["']?\s*(?P<sign>[:=]+|\bis(?: now)?:?|\bwas)\s*["']?| of |\s+)$"""
)


class _Field(NamedTuple):
    name: str
    #: Where its number is among the line's, and the one that it is to be divided by.
    index: int  # type: ignore[assignment]
    divisor: int | None
    #: The less the name and the line say, the more it takes to tell a result from a count.
    decimals: int
    is_metric: bool


def values_in(line: str) -> dict[str, float]:
    """The values that a line of progress gives, by their names in lower snake case.

    A value is a number beside its name. A leading `train`, `val` or `test` applies to the whole
    line. A fraction is divided out, and a percentage stays as printed. Counters, times, shapes
    and settings are no values.
    """
    if len(line) > MAX_LINE or len(parts := _NUMBER.split(line)) == 1:
        return {}
    numbers, values = parts[1::2], {}
    for name, index, divisor, decimals, _ in _fields(tuple(parts[::2])):
        text = numbers[index].replace(",", "")
        if divisor is not None:
            part, whole = float(text), numbers[divisor].replace(",", "").removesuffix(".0")
            if whole.isdecimal() and 0 <= part <= float(whole) > 1 and not part % 1:
                values[name] = part / float(whole)
        elif decimals > 1:
            if len(text.partition(".")[2]) >= decimals:
                values[name] = float(text)
        elif not decimals or not text.lstrip("+-").isdecimal():
            values[name] = float(text)
    return values


def snake_case(name: str) -> str:
    """`Loss/val` gives `loss_val`, `valAcc` gives `val_acc`, and `mIoU` gives `miou`."""
    return "_".join(
        re.findall(r"[^\W_]+", re.sub("(?<=[a-z]{2})(?=[A-Z][a-z]|F1)", "_", name).lower())
    )


@functools.lru_cache(1024)
def _fields(texts: tuple[str, ...]) -> tuple[_Field, ...]:
    words = _LETTERS.findall(" ".join(texts).replace("^", ""))
    if len(texts) > _MAX_NUMBERS or not any(map(_is_telling, words)):
        return ()
    pieces = (re.sub(_N, " ", text) + chr(_FIRST + index) for index, text in enumerate(texts))
    shape = "".join(pieces)[:-1]
    if _NO_PROGRESS.search(shape):
        return ()
    counts = bool(re.search(rf"(?i)\b(?!\w+s\b){_COUNTER}\W{{0,6}}(?<![=,]){_N}|\[\s*{_N}", shape))
    for pattern, replacement in _REWRITES:
        shape = pattern.sub(replacement, shape)
    found = list(_candidates(shape, counts))
    fields = [field for field in found if field]
    # A rate or an unknown name is a value beside a metric, or beside a counter and no setting.
    is_progress = (counts or _HEADING.search(shape)) and None not in found
    if not is_progress and not any(field.is_metric for field in fields):
        vague = (field for field in fields if _VAGUE.issuperset(field.name.split("_")))
        fields = [field._replace(decimals=4) for field in vague if None not in found]
    return tuple({field.name: field for field in reversed(fields)}.values())[::-1]


def _candidates(shape: str, counts: bool) -> Iterator[_Field | None]:
    """A field for each number that has a name, or None if that is the name of a setting."""
    leading = re.match(rf"(?i)\W*({_SPLIT})\b(?![-/])(?! (complete|finished|done))", shape)
    split, start = leading[1].lower() if leading else "", 0
    for number in re.finditer(_N, shape):
        if number.start() < start:
            continue
        before, start = shape[start : number.start()][-200:], number.end()
        unit, fraction = _UNIT.match(shape, start), _FRACTION.match(shape, start)
        start = after.end() if (after := unit or fraction) else start
        named = _NAME.search(before)
        for header in re.findall(
            rf"(?i)\b({_SPLIT})(?: set| metrics| results?| epoch)?(?:[:\]),]|\.?\s\s|\s*[-|=>])",
            before[: named.start()] if named else before,
        ):
            split = header.lower()
        words = _name_in(named["words"]) if named else []
        if not named or not words or unit:
            continue
        is_at_k = _AT_K.search(named["words"])
        kind = "metric" if is_at_k else _kind(words, "_" in named["words"], counts)
        if kind == "setting":
            yield None
        if kind not in ("metric", "other") or (
            fraction and (kind != "metric" or "/" in before[-12:] or words[-1] == "loss")
        ):
            continue
        if not named["sign"] and len(words) > 1 and not is_at_k and not _ends_a_name(words):
            is_column = re.search(r"(\||\t| -) *$", before[: named.start()]) and len(words) < 4
            if not (counts and is_column and re.match(r" *(\||\t|- |$)", shape[start:])):
                continue
        if SPLITS.isdisjoint(words):
            words = [split, *words] if split and (leading or kind == "metric") else words
        elif _applies_further(named["words"], words[0], shape[start:]):
            split = words[0]
        is_sure = counts or (named["sign"] and _AMBIGUOUS.isdisjoint(words))
        decimals = 0 if kind == "metric" and (is_sure or re.match(" ?%", shape[start:])) else 1
        divisor = ord(fraction[1]) - _FIRST if fraction else None
        yield _Field("_".join(words), ord(number[0]) - _FIRST, divisor, decimals, kind == "metric")


def _name_in(phrase: str) -> list[str]:
    spoken = phrase.rpartition(". ")[2] if re.search(r"\w{6}\. ", phrase) else phrase
    words = spoken.replace("^", "").split(" ")
    last = max((i for i, word in enumerate(words) if word.lower() in _FILLERS), default=-1)
    words = snake_case(" ".join(words[last + 1 :])).split("_")
    is_count = words[0] in _COUNTERS and words[0][-1] == "s" and len(words) > 1
    is_left_over = words[0] in ("", "the") or (is_count and "_" not in spoken)
    return words[is_left_over:]


@functools.lru_cache(4096)
def _is_telling(text: str) -> bool:
    """Every line of progress has such a word, and looking for one is quick."""
    words = snake_case(text).split("_")
    return "@" in text or any(w in _COUNTERS or w in _VAGUE or _is_metric(w) for w in words)


def _is_metric(word: str) -> bool:
    return word in _METRICS or mode_by_name(word) is not None or bool(_IN_CJK.search(word))


def _core(words: list[str]) -> list[str]:
    return [word for word in words if word not in SPLITS and not word.isdecimal()]


def _ends_a_name(words: list[str]) -> bool:
    """As opposed to a sentence that goes on to its number, such as "loss decreased by"."""
    return (
        _VAGUE.issuperset(words)
        or any(_is_metric(word) or word in ("lr", "rate", "norm") for word in _core(words)[-1:])
        or (_is_metric(words[0]) and len(words) == 2 and words[1] not in ("by", "in", "on", "for"))
    )


def _kind(words: list[str], is_identifier: bool, counts: bool) -> str:
    """ "metric", "setting", "count" for counts, times and sizes, or "other"."""
    core = _core(words)
    if is_identifier and any(map(_is_metric, core)) and core[-1] in ("step", "epoch"):
        core.pop()
    if not _SETTINGS.isdisjoint(core) or core[:2] in (["max", "grad"], ["grad", "acc"]):
        is_sure = core[-1] == "loss" or "k" in core or (counts and core[0] != "grad")
        is_measured = _is_metric(core[-1]) and core[0] not in ("lambda", "weight", "num", "n")
        return "metric" if is_sure and is_measured else "setting"
    if (core and _is_metric(core[-1])) or core == ["ep", "r"]:
        return "metric"
    if not _NO_VALUES.isdisjoint(core[-1:] if any(map(_is_metric, core)) else core):
        return "count" if not _is_metric(core[0]) or SPLITS.isdisjoint(words[1:]) else "metric"
    return "metric" if any(map(_is_metric, core)) else "other"


def _applies_further(phrase: str, word: str, rest: str) -> bool:
    """In "epoch 3: val loss 0.4, acc 0.9" it does. After "train loss", "acc" may be a test's."""
    if word not in SPLITS or not re.search(rf"(?i)\b{word}\.? ", phrase):
        return False
    return not word.startswith("tr") or bool(re.search(rf"(?i)\b(?!tr){_SPLIT}\b", rest))
