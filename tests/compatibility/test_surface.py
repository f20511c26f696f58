"""Every name, flag, variable, default, route and metric of the release still holds. Additions are free."""

from tests.compatibility import surface
from tests.compatibility.release import RELEASES

# This release has all that the one before it had.
RELEASED = RELEASES["53528f5"]
# Defaults that CHANGELOG.md says have changed, or that now apply only where no value is given.
CHANGED_DEFAULTS = {
    "--drain-timeout": ("router", "serve", "worker"),
    "--router-queue-size": ("router", "serve", "simulate"),
    "--router-queue-timeout-secs": ("router", "serve", "simulate"),
    "--max-num-seqs": ("serve", "worker"),
    "--engine-seeds": ("doctor", "router", "serve"),
}


def check(file_name, facts):
    promised, facts = (RELEASED / file_name).read_text().splitlines(), set(facts)
    changed = tuple(
        f"{each} {flag} defaults" for flag, commands in CHANGED_DEFAULTS.items() for each in commands
    )
    broken = [fact for fact in promised if fact not in facts and not fact.startswith(changed)]
    assert promised
    assert not broken, "Users of the release depend on these:\n" + "\n".join(broken)


def test_exported_names_keep_their_signatures():
    check("python.txt", surface.python_facts())


def test_commands_keep_their_flags_variables_and_defaults():
    check("commands.txt", surface.command_facts())


async def test_routes_and_metrics_keep_their_names(tmp_path):
    check("http.txt", await surface.http_facts(tmp_path))
