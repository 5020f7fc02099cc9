"""Take each recipe of examples/zoo/speech through its example, in Python and in C, and compare with the source.

    python -m scripts.speech.run --write
    python -m scripts.speech.run gtcrn whisper

Packages and projects stay in build/speech/NAME, and a second run uses them again: delete them to compile afresh.
"""

import argparse
import contextlib
import json
import sys
import tomllib
from dataclasses import asdict
from pathlib import Path

from scripts.common import corpus
from scripts.common.doc_sections import ROOT, section
from scripts.common.reporting import print_row
from scripts.speech import decoders, noise, voices, widths
from scripts.speech.common import Finding
from scripts.zoo.recipes import FOLDER
from scripts.zoo.sources import Sources

_CHECKS = {
    check.__name__: check
    for check in (
        noise.gtcrn,
        noise.denoise,
        voices.wake_word,
        voices.piper,
        decoders.whisper,
        decoders.chat,
        widths.widths,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(_CHECKS)}")
    parser.add_argument("--from", dest="folders", type=Path, action="append", default=[], help="look here for files")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "speech")
    parser.add_argument("--write", action="store_true", help="write the manual's table, once every recipe has run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(_CHECKS):
        parser.error(f"There is no recipe '{unknown.pop()}'.")
    work = arguments.work.absolute()
    sources = Sources([*arguments.folders, corpus.FOLDER], work / "files")
    recipes = {name: tomllib.loads((FOLDER / "speech" / f"{name}.toml").read_text()) for name in _CHECKS}
    for name in arguments.names or _CHECKS:
        files, findings = [sources.get(**each).absolute() for each in recipes[name]["files"]], []
        (work / name).mkdir(parents=True, exist_ok=True)
        (work / f"{name}.json").unlink(missing_ok=True)
        with contextlib.chdir(work / name):
            for finding in _CHECKS[name](files, recipes[name]["target"]):
                print(name, finding, file=sys.stderr, flush=True)
                findings.append(asdict(finding))
        (work / f"{name}.json").write_text(json.dumps(findings))
    done = {name: path for name in _CHECKS if (path := work / f"{name}.json").exists()}
    found = {name: [Finding(**each) for each in json.loads(path.read_text())] for name, path in done.items()}
    with section(ROOT / "docs" / "speech-examples.md", "results", arguments.write and len(done) == len(_CHECKS)):
        print("| Model | Check | Result |\n|---|---|---|")
        for name, rows in found.items():
            for at, each in enumerate(rows):
                title = "" if at else f"{recipes[name]['title']}, `{recipes[name]['target']}`"
                print_row(title, each.what, each.result if each.passed else f"**Missed:** {each.result}")
    return int(not all(each.passed for rows in found.values() for each in rows))


if __name__ == "__main__":
    raise SystemExit(main())
