"""Every number in `[[environment]]`, `[sampling]` and `[budget]` has a limit."""

import msgspec
import pytest
from msgspec import inspect

from commonweight.environments.config import BudgetConfig, EnvironmentConfig, SamplingConfig


def numbers(kind, name=""):
    """Yield the name and type of each number within `kind`."""
    match kind:
        case inspect.IntType() | inspect.FloatType():
            yield name, kind
        case inspect.StructType(fields=fields):
            for field in fields:
                yield from numbers(field.type, f"{name}.{field.name}")
        case inspect.Metadata(type=inner) | inspect.ListType(item_type=inner) | inspect.DictType(value_type=inner):
            yield from numbers(inner, name)
        case inspect.UnionType(types=inner) | inspect.TupleType(item_types=inner):
            for each in inner:
                yield from numbers(each, name)


@pytest.mark.parametrize("section", [EnvironmentConfig, SamplingConfig, BudgetConfig])
def test_every_number_has_both_bounds(section):
    found = list(numbers(inspect.type_info(section)))
    assert found and not [name for name, n in found if (None, None) in [(n.ge, n.gt), (n.le, n.lt)]]


@pytest.mark.parametrize("number", [float("nan"), float("inf"), -float("inf"), 1 << 64])
@pytest.mark.parametrize(
    ("key", "holding"),
    [
        ("weight", lambda number: number),
        ("format", lambda number: {"weight": number}),
        ("generator", lambda number: {"max_value": number}),
        ("verifiers", lambda number: {"agent": {"timeouts": [1, number]}}),
        ("eval_taskset", lambda number: {"share": number}),
    ],
)
def test_an_endless_number_is_refused_even_in_another_librarys_table(key, holding, number):
    with pytest.raises(msgspec.ValidationError, match=key):
        msgspec.convert({"kind": "math", key: holding(number)}, EnvironmentConfig)


@pytest.mark.parametrize("settings", [{"generator": {"size": 10**9}}, {"eval_data": "chain_sum", "eval_rows": 10**9}])
def test_only_so_many_problems_are_generated(settings):
    with pytest.raises(msgspec.ValidationError, match="at most 10,000,000"):
        msgspec.convert({"kind": "reasoning-gym", "data": "chain_sum", **settings}, EnvironmentConfig)
