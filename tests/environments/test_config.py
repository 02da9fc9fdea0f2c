"""The limits of the `[[environment]]` tables that other libraries read."""

import msgspec
import pytest

from commonweight.environments.config import EnvironmentConfig


@pytest.mark.parametrize("key", ["generator", "verifiers", "eval_taskset"])
def test_another_librarys_table_may_hold_infinity_but_no_whole_number_beyond_64_bits(key):
    msgspec.convert({"kind": "math", key: {"timeout": float("inf")}}, EnvironmentConfig)
    with pytest.raises(msgspec.ValidationError, match=key):
        msgspec.convert({"kind": "math", key: {"agent": {"seeds": [1, 1 << 64]}}}, EnvironmentConfig)


@pytest.mark.parametrize("settings", [{"generator": {"size": 10**9}}, {"eval_data": "chain_sum", "eval_rows": 10**9}])
def test_only_so_many_problems_are_generated(settings):
    with pytest.raises(msgspec.ValidationError, match="at most 10,000,000"):
        msgspec.convert({"kind": "reasoning-gym", "data": "chain_sum", **settings}, EnvironmentConfig)
