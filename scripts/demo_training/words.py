"""Word lists, and the irrelevant text that the model must learn to read past."""

import string
from random import Random


def _words(text: str) -> list[str]:
    return [word.replace("_", " ") for word in text.split()]


CODE_NAMES = _words(
    """apple banana cherry lemon mango peach grape melon tiger zebra otter panda eagle whale horse
    mouse red blue green yellow purple orange silver gold door safe gate locker vault garage office
    attic"""
)
CONDITIONS = _words("sunny cloudy rainy snowy windy foggy clear stormy")
CITIES = _words(
    """Paris London Tokyo Berlin Madrid Rome Beijing Shanghai Seoul Sydney Toronto Chicago Boston
    Seattle Austin Denver Miami Dublin Oslo Vienna Prague Warsaw Lisbon Athens Cairo Lagos Nairobi
    Mumbai Delhi Bangkok Singapore Jakarta Manila Hanoi Lima Bogota Santiago Havana Moscow Kyiv
    Istanbul Dubai Zurich Geneva Munich Hamburg Amsterdam Brussels Stockholm Helsinki Copenhagen
    Budapest Milan Venice Barcelona Edinburgh Montreal Vancouver Melbourne Auckland Osaka Kyoto
    Taipei Shenzhen Houston Dallas Phoenix Portland Atlanta Washington Philadelphia Quito Accra
    New_York San_Francisco Los_Angeles Hong_Kong Buenos_Aires Cape_Town Mexico_City San_Diego
    Las_Vegas Tel_Aviv Kuala_Lumpur Rio_de_Janeiro"""
)
SYSTEM_PROMPTS = [
    "You are a helpful assistant.",
    "You are a coding agent. Use the tools when you need them.",
    "Be brief.",
    "Answer the question.",
    "You are a calculator.",
    "Reasoning Effort: Max",
]
_PROSE = _words(
    """the the the a a of and and to in in is is it that for for on with as was at by from this
    you we they not are be have has will can what how when who which there all one two more some
    time day year people way thing world house river road tree book story file test code line
    number sum weather city name list user function value error old new long small good little
    quiet make read write run find tell give use add look see say went came over under after"""
)
_TASK_WORDS = _words(
    """city total ones tens hundreds hello question answer looking thanks think please now tools
    noted reasoning effort max type object string properties parameters description required
    temperature condition forecast path query command search bash unit get"""
)
_KNOWN_WORDS = _PROSE + 2 * _TASK_WORDS + CODE_NAMES + CONDITIONS + CITIES
_SYLLABLE_STARTS = [*"bcdfghjklmnpqrstvwxyz", *_words("br ch cl dr fr gr ph sh st th tr ll ss"), ""]
_SYLLABLE_ENDS = [*"aeiouaeiouy", *_words("an en in on ar er or ur al el is us am ou ia ing est")]
_SYMBOLS = string.punctuation + string.digits + string.ascii_letters + "   \n\n\t"


def invented_word(rng: Random) -> str:
    syllables = rng.choice([1, 2, 2, 2, 3, 3])
    word = "".join(
        rng.choice(_SYLLABLE_STARTS) + rng.choice(_SYLLABLE_ENDS) for _ in range(syllables)
    )
    return word + rng.choice(string.ascii_lowercase) * (rng.random() < 0.3)


def _splice(rng: Random) -> str:
    """Fragments of known words reach every token that an unknown word can be spelled with."""
    first, second = (word.split()[-1] for word in rng.choices(_KNOWN_WORDS, k=2))
    start = rng.choice([0, 0, rng.randrange(len(second)), len(second)])
    return first[: rng.randint(1, 7)] + second[start : start + rng.randint(2, 7)].lower()


def city(rng: Random) -> str:
    """Mostly invented, so that the name has to be copied and cannot be remembered."""
    if rng.random() < 0.25:
        return rng.choice(CITIES)
    spell = rng.choices([invented_word, invented_word, _splice], k=1 + (rng.random() < 0.15))
    return " ".join(each(rng).title() for each in spell)


def _odd_word(rng: Random) -> str:
    kind = rng.random()
    if kind < 0.25:
        return str(rng.randrange(10 ** rng.randint(1, 5)))
    if kind < 0.4:
        return rng.choice(CODE_NAMES)
    if kind < 0.65:
        return _splice(rng)
    if kind < 0.75:
        return invented_word(rng)
    if kind < 0.95:
        return "".join(rng.choices(_SYMBOLS, k=rng.randint(1, 4)))
    return chr(rng.randrange(*rng.choice([(0xA1, 0x800), (0x800, 0xD000), (0x1F300, 0x1F650)])))


def sentence(rng: Random) -> str:
    oddness = rng.choice([0.0, 0.1, 0.3, 0.8])
    text = " ".join(
        _odd_word(rng) if rng.random() < oddness else word
        for word in rng.choices(_PROSE, k=rng.randint(2, 9))
    )
    return text[0].upper() + text[1:] + rng.choice("......?!,:")


def filler(rng: Random, sentences: int) -> str:
    return rng.choice("    \n").join(sentence(rng) for _ in range(sentences))
