"""No policy changes its placements by accident."""

import json

import pytest

from tests.compatibility.placements import BASELINE, POLICIES, digests


@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_places_requests_as_before(policy):
    remedy = f"If this is meant, run: python -m tests.compatibility.placements {policy}"
    assert digests(policy) == json.loads(BASELINE.read_text())[policy], remedy
