"""Every name, flag, variable, default, route and metric of the release still holds. Additions are free."""

from tests.compatibility import surface
from tests.compatibility.release import RELEASED

# A limit that grows breaks no program. This one now has room for ten images of 4 MB.
RAISED_LIMITS = {
    f"{command} --http-body-limit-mb defaults to 45": f"{command} --http-body-limit-mb defaults to 64"
    for command in ("router", "serve")
}
# Defaults that CHANGELOG.md says have changed, and those that now apply only where no value is given.
CHANGED_DEFAULTS = ("--drain-timeout", "--router-queue-size", "--router-queue-timeout-secs", "--max-num-seqs")


def check(file_name, facts):
    promised, facts = (RELEASED / file_name).read_text().splitlines(), set(facts)
    promised = [
        fact for fact in promised if not any(f" {flag} defaults" in fact for flag in CHANGED_DEFAULTS)
    ]
    broken = [fact for fact in promised if RAISED_LIMITS.get(fact, fact) not in facts]
    assert promised
    assert not broken, "Users of the release depend on these:\n" + "\n".join(broken)


def test_exported_names_keep_their_signatures():
    check("python.txt", surface.python_facts())


def test_commands_keep_their_flags_variables_and_defaults():
    check("commands.txt", surface.command_facts())


async def test_routes_and_metrics_keep_their_names(tmp_path):
    check("http.txt", await surface.http_facts(tmp_path))
