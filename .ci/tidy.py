#!/usr/bin/env python3
"""Runs clang-tidy on the sources of a finished Ninja build, skipping each that has passed before as it is now."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "regraft" / "tidy"
# The commands are g++'s. Its warnings are for the build to report, and some of its options mean nothing to clang.
TIDY = ["clang-tidy", "--quiet", "--extra-arg=-w", "--extra-arg=-Qunused-arguments"]
PRECOMPILED = re.compile(r" -Winvalid-pch -include (.*cmake_pch\.hxx)")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else "missing"


def files_read(build: Path) -> dict[Path, list[Path]]:
    """For each source, itself and every header that the compiler opened for it, but for precompiled ones."""
    records = (record.splitlines()[1:] for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"))
    lists = [[Path(os.path.normpath(build / line.strip())) for line in record] for record in records]
    return {files[0]: files for files in lists if files}


def fingerprint(command: str, files: list[Path], version: str) -> str:
    """Covers all that a result depends on, but not where the checkout is."""
    options = re.sub(r" -W\S+", "", command.replace(str(ROOT), ""))
    parts = [version, *TIDY, digest(ROOT / ".clang-tidy"), options, *map(digest, files)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def check(entry: dict[str, str], mark: Path) -> bool:
    # clang cannot read g++'s precompiled header, and without it a missing include shows.
    options = shlex.split(PRECOMPILED.sub("", entry["command"]).split(" -o ")[0])[1:]
    options = [option for option in options if option != "-fcx-limited-range"]  # which clang refuses
    command = [*TIDY, entry["file"], "--", *options]
    result = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        mark.touch()
    else:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="check only these files and folders")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_intermixed_args()
    build = arguments.build.resolve()

    PASSED.mkdir(parents=True, exist_ok=True)
    version = output_of("clang-tidy", "--version").split("Host CPU")[0]
    read = files_read(build)
    marks = {}
    entries = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"])
        chosen = any(source.is_relative_to(path.resolve()) for path in arguments.paths)
        if not chosen or source.is_relative_to(ROOT / "build") or source.is_relative_to(build):
            continue
        if source not in read:
            parser.error(f"{source} has not been built")
        precompiled = [file for header in PRECOMPILED.findall(entry["command"]) for file in read[Path(header + ".cxx")]]
        marks[source] = PASSED / fingerprint(entry["command"], read[source] + precompiled, version)
        entries[source] = entry
    if not marks:
        parser.error("the build has no such sources")

    pending = [source for source, mark in marks.items() if not mark.exists()]
    print(f"clang-tidy: checking {len(pending)} of {len(marks)} files", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(lambda source: check(entries[source], marks[source]), pending))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
