"""Runs every line of cases.jsonl: small inputs of the kinds that broke other libraries."""

import json
from pathlib import Path

import convd
import pytest
from job_case import JobCase

CASES = [
    json.loads(line)
    for line in (Path(__file__).parent.parent / "data/cases.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize(
    "case", CASES, ids=[f"{n}-{case['kind']}" for n, case in enumerate(CASES, 1)]
)
def test_result_matches_reference_or_expected_error(client, case):
    fields = {name: value for name, value in case.items() if name not in ("kind", "note", "expect")}
    for memory in ("private", "shared", "resident"):
        test_case = JobCase(**fields, memory=memory)
        if case.get("expect") == "error":
            with pytest.raises(convd.Error) as error:
                test_case.run(client, test_case.generate_operands())
            assert error.value.code == "invalid_argument"
        else:
            test_case.check(client)
