"""The Dockerfile's install steps, in a clean environment. Only the router's: torch takes minutes."""

from tests.support.compose import Project
from tests.support.images import install, run


async def test_the_router_image_installs_no_torch_and_runs_the_mock_fleet(tmp_path, deploy):
    variables = {"WORKERS": "1", "WORKLOAD": "chat:requests=4,pause=0,output=4"}
    with Project(tmp_path, deploy / "compose.mock.yaml", **variables) as project:
        project.venv = install("router", tmp_path)
        packages = run(project.venv / "bin/pip", "freeze")
        assert "tokenizers==1." in packages and "torch" not in packages
        await project.up()
        await project["loadtest"].reaches("service_completed_successfully")
        await project.stop()
