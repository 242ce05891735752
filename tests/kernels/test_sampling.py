import pytest
import torch
from support.kernels import FLOAT32_TARGETS, both_forms
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from graphsafe.kernels.plan import ALL_BANNED, NO_TOKEN, NOT_FINITE, Column
from graphsafe.kernels.sampling import GENERATED, sample

OPTIONS = [
    {},
    {"TEMPERATURE": 0.7},
    {"TEMPERATURE": 1.3, "TOP_K": 5},
    {"TEMPERATURE": 1.0, "TOP_K": 1},
    {"TEMPERATURE": 1.0, "TOP_P": 0.6},
    {"TEMPERATURE": 2.0, "MIN_P": 0.3},
    {"TEMPERATURE": 1.5, "TOP_K": 9, "TOP_P": 0.8, "MIN_P": 0.05},
    {"ADJUSTED": 1, "REPETITION": 1.7, "FREQUENCY": 0.4, "PRESENCE": -0.9},
    {"ADJUSTED": 1, "REPETITION": 0.8, "TEMPERATURE": 0.9, "TOP_K": 7},
    {"SAMPLES": 0},
]


def make_step(logits, each_options):
    count, vocabulary = logits.shape
    rows = torch.zeros(count, len(Column), dtype=torch.int32)
    rows[:, Column.SLOT] = torch.randperm(count) + 1
    rows[:, Column.SEED_LOW : Column.SEED_HIGH + 1] = torch.randint(-(2**31), 2**31, (count, 2))
    for row, options in zip(rows, each_options, strict=True):
        for name, value in {"SAMPLES": 1, "TOP_P": 1.0, "REPETITION": 1.0, **options}.items():
            (row.view(torch.float32) if isinstance(value, float) else row)[Column[name]] = value
    lengths, last_tokens = torch.randint(1, 1000, (2, count + 1), dtype=torch.int32)
    occurrences = torch.randint(0, 6, (count + 1, vocabulary), dtype=torch.int32)
    return [
        logits,
        rows,
        lengths,
        last_tokens[:, None].clone(),
        torch.randn(count + 1, vocabulary),
        occurrences,
    ]


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
@pytest.mark.parametrize("logits", ["normal", "tied", "masked"])
def test_triton_draws_the_same_tokens_as_the_twin(device, dtype, logits):
    repeats, vocabulary = (8, 151_936) if device == "cuda" else (1, 9_000)
    scores = torch.randn(repeats * len(OPTIONS), vocabulary) * 3
    if logits == "tied":
        scores = scores.round()
    if logits == "masked":
        scores[:, 4:-3] = -torch.inf
    (found, after), (expected, expected_after) = both_forms(
        "sample", device, *make_step(scores, OPTIONS * repeats)
    )
    assert found.tolist() == expected.tolist()
    assert torch.equal(after[3].cpu(), expected_after[3])
    assert torch.equal(after[5].cpu(), expected_after[5])


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
@pytest.mark.parametrize(
    ("value", "where", "code"),
    [
        (torch.nan, slice(None), NOT_FINITE),
        (torch.nan, 200, NOT_FINITE),
        (torch.inf, 200, NOT_FINITE),
        (-torch.inf, slice(None), ALL_BANNED),
    ],
    ids=["all NaN", "one NaN", "one infinite", "all banned"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_give_a_code_and_leave_a_token_of_the_vocabulary(device, dtype, value, where, code):
    logits = torch.randn(len(OPTIONS), 263)
    logits[:, where] = value
    step = make_step(logits, OPTIONS)
    slots, occurrences = step[1][:-1, Column.SLOT], step[5].clone()
    step[3].fill_(999)
    for tokens, after in both_forms("sample", device, *step):
        assert tokens.tolist() == [code] * len(slots) + [NO_TOKEN]
        assert all(0 <= token < 263 for token in after[3].cpu()[slots, 0].tolist())  # The next step reads it.
        assert torch.equal(after[5].cpu(), occurrences)


@pytest.mark.parametrize(("device", "dtype"), FLOAT32_TARGETS)
def test_sampling_ahead_is_sampling_after_the_drafts(device, dtype):
    count, size, vocabulary = len(OPTIONS), 3, 12
    _, rows, lengths, _, bias, occurrences = make_step(torch.empty(count, vocabulary), OPTIONS)
    rows[:, Column.FIRST], rows[:, Column.COUNT] = torch.arange(count) * size, size
    logits, slots = torch.randn(count * size + 1, vocabulary), rows[:, Column.SLOT]
    history = torch.randint(vocabulary, (count + 1, 1004), dtype=torch.int32)
    owners = torch.tensor([*sorted([*range(count)] * size), 0], dtype=torch.int32)
    positions = (lengths[slots[owners]] + torch.arange(len(owners)) % size).int()
    results = both_forms(
        "sample_ahead", device, logits, rows, owners, positions, history, bias, occurrences, False
    )
    expected = []
    for ahead in range(size):
        at = lengths + ahead + 1
        expected.append(sample(logits[ahead:-1:size], rows, at, history.clone(), bias, occurrences.clone()))
        occurrences[torch.arange(count + 1), history[torch.arange(count + 1), at]] += GENERATED
    for tokens, _ in results:
        assert tokens.tolist() == [*torch.stack(expected, 1).flatten().tolist(), NO_TOKEN]


def chi_square(tokens, probabilities):
    counts = torch.bincount(tokens.cpu().long(), minlength=len(probabilities))
    allowed = probabilities > 0
    assert not counts[~allowed].any()
    expected = probabilities[allowed] * len(tokens)
    return ((counts[allowed] - expected) ** 2 / expected).sum()


@pytest.mark.parametrize("options", [OPTIONS[at] for at in (1, 2, 4, 5, 6)])
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_the_distribution_is_that_of_transformers_warpers(device, options, varying):
    draws, logits = 3000, torch.linspace(-1, 1.5, 16)[torch.randperm(16)]
    step = make_step(logits.expand(draws, -1).contiguous(), [options] * draws)
    if varying == "position":
        step[1][:, Column.SEED_LOW : Column.SEED_HIGH + 1] = 5
        step[2] = torch.arange(draws + 1, dtype=torch.int32)
    tokens = sample(*(tensor.to(device) for tensor in step))

    def probabilities(temperature):
        scores = TemperatureLogitsWarper(temperature)(None, logits[None])
        for name, warper in (
            ("TOP_K", TopKLogitsWarper),
            ("TOP_P", TopPLogitsWarper),
            ("MIN_P", MinPLogitsWarper),
        ):
            scores = warper(options[name])(None, scores) if name in options else scores
        return scores.softmax(1)[0]

    one_in_a_thousand = 37.7  # For 15 degrees of freedom.
    assert chi_square(tokens, probabilities(options["TEMPERATURE"])) < one_in_a_thousand
    if len(options) == 1:
        assert chi_square(tokens, probabilities(options["TEMPERATURE"] * 1.25)) > one_in_a_thousand
