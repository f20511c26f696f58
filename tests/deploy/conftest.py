import asyncio

import pytest

from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.site import Site
from tests.support.compose import copy_deploy
from tests.support.images import need


@pytest.fixture
def deploy(tmp_path):
    """A copy of deploy/, for a test to add settings to."""
    return copy_deploy(tmp_path)


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    for program in (
        "etcd",
        "kube-apiserver",
        "kube-controller-manager",
        "kubectl",
        "helm",
        "bwrap",
        "dnsmasq",
    ):
        need(program)
    plane = ControlPlane(tmp_path_factory.mktemp("plane"))
    try:
        asyncio.run(plane.start())
        yield plane
    finally:
        plane.stop()


@pytest.fixture
async def site(plane, tmp_path):
    async with Site(plane, await plane.new_namespace(), tmp_path) as site:
        yield site
