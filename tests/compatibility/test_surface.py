"""Every name, flag, variable, default, route and metric of the release still holds. Additions are free."""

from tests.compatibility import surface
from tests.compatibility.release import RELEASES

# This release has all that the one before it had.
RELEASED = RELEASES["53528f5"]
# Defaults that CHANGELOG.md says have changed, or that now apply only where no value is given.
CHANGED_DEFAULTS = {
    f"{command} {flag} defaults to {old}": f"{command} {flag} defaults to {new}"
    for flag, old, new, commands in (
        ("--drain-timeout", "25.0", "600.0", ("router",)),
        ("--router-queue-size", "1024", "nothing", ("router", "serve", "simulate")),
        ("--router-queue-timeout-secs", "60.0", "nothing", ("router", "serve", "simulate")),
        ("--max-num-seqs", "256", "nothing", ("serve", "worker")),
        ("--engine-seeds", "needed", "never", ("doctor", "router", "serve")),
    )
    for command in commands
}


def check(file_name, facts):
    promised, facts = (RELEASED / file_name).read_text().splitlines(), set(facts)
    broken = [fact for fact in promised if CHANGED_DEFAULTS.get(fact, fact) not in facts]
    assert promised
    assert not broken, "Users of the release depend on these:\n" + "\n".join(broken)


def test_exported_names_keep_their_signatures():
    check("python.txt", surface.python_facts())


def test_commands_keep_their_flags_variables_and_defaults():
    check("commands.txt", surface.command_facts())


async def test_routes_and_metrics_keep_their_names(tmp_path):
    check("http.txt", await surface.http_facts(tmp_path))
