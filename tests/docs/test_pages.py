"""Every link leads somewhere, and every command, flag and file that a page names exists."""

import argparse
import importlib
import importlib.util
import re
import shlex

import pytest

from kvroute.cli import COMMANDS
from kvroute.flags import add_flags
from tests.docs.pages import CHECKOUT, PAGES, README, anchors, fenced, inline_code, links

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def shell_lines(page):
    return [line for block in fenced(page, "sh") for line in block.replace("\\\n", " ").splitlines()]


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert [link for link in links(page) if "://" not in link and is_broken(link)] == []


def test_the_readme_lists_every_page():
    listed = {CHECKOUT / link.partition("#")[0] for link in links(README)}
    assert set(PAGES) - listed == {README}


@each_page
def test_kvroute_takes_the_flags_of_each_example(page):
    unknown = []
    for line in shell_lines(page):
        if found := re.search(rf"(?:^|[ /])kvroute ({'|'.join(COMMANDS)})\b([^|>&;]*)", line):
            parser = argparse.ArgumentParser(allow_abbrev=False)
            add_flags(parser, importlib.import_module(f"kvroute.commands.{found[1]}").Settings)
            words = [word for word in shlex.split(found[2], comments=True) if not word.startswith("$")]
            unknown += [word for word in parser.parse_known_intermixed_args(words)[1] if word[0] == "-"]
    assert unknown == []


@each_page
def test_make_targets_modules_and_files_exist(page):
    code = "\n".join(shell_lines(page) + inline_code(page))
    rules = re.findall(r"(?m)^(\w[\w -]*):(?!=)", (CHECKOUT / "Makefile").read_text())
    targets = re.findall(r"\bmake ([a-z][\w-]*)", code)
    assert set(targets) <= {target for rule in rules for target in rule.split()}
    modules = re.findall(r"python -m ((?:benchmarks|tests)[\w.]*)", code)
    assert [module for module in modules if not importlib.util.find_spec(module)] == []
    paths = re.findall(r"(?<![\w/.-])(?:benchmarks|docs|scripts|tests|deploy/helm)/[\w./-]*", code)
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []
