"""`upcast push`: uploads an adapter or a merge to the Hugging Face Hub."""

from __future__ import annotations

import argparse
import sys

from ..data import InputError, printable
from .contents import read_contents

_DESCRIPTION = """\
Uploads a run's adapter, or its merge, with a card, as one commit. Only files that Upcast wrote
there are sent. It needs a token that may write: run `hf auth login`, or set HF_TOKEN."""
_EXAMPLES = """\
Examples:
  upcast push runs/quickstart my-name/orders-lora
  upcast push runs/quickstart my-name/orders --merged --public"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="upcast push",
        usage="upcast push RUN_DIR|CONFIG.yaml|FOLDER REPO_ID [options] [key=value ...]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("target", metavar="RUN_DIR|CONFIG.yaml|FOLDER", help="a run, or the folder of an adapter or a merge")
    add(
        "repo", metavar="REPO_ID", help="OWNER/NAME, or NAME under your own account. It is created if need be"
    )
    add("settings", metavar="key=value", nargs="*", default=[], help="as for any command, such as output=")
    add(
        "--merged",
        action="store_true",
        help="upload the merge (merge.output), not the adapter (export.output)",
    )
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument(
        "--public",
        action="store_true",
        help="make the repository public, history included, or push to one that is",
    )
    visibility.add_argument("--private", action="store_false", dest="public", help="the default")
    add("--revision", metavar="BRANCH", help="the branch, which is created if need be. Default: main")
    add("--message", "-m", metavar="TEXT", help="of the commit")
    add(
        "--base-model",
        metavar="OWNER/NAME",
        help="the base's name on the Hub, if the run took it from a folder",
    )
    add("--allow-stale", action="store_true", help="upload an output of another step than the run's result")
    add("--dry-run", action="store_true", help="list what would be uploaded, without asking the Hub")
    parser.set_defaults(public=False)
    return parser


def _say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def _push(arguments: argparse.Namespace) -> None:
    contents = read_contents(
        arguments.target, arguments.settings, arguments.merged, arguments.allow_stale, arguments.base_model
    )
    from .hub import check_name, upload  # only now, since huggingface_hub is slow to import

    check_name("REPO_ID", arguments.repo)
    if arguments.base_model is not None:
        check_name("--base-model", arguments.base_model)
    for note in contents.notes:
        _say(note)
    if arguments.dry_run:
        print("\n".join(sorted(contents.files)))
        return
    print(upload(contents, arguments.repo, arguments.public, arguments.revision, arguments.message, _say))


def main() -> None:
    arguments = _parser().parse_intermixed_args()
    try:
        _push(arguments)
    except (InputError, OSError) as error:
        _say(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        _say(f"error: {sys.executable} has no module {error.name}. Install it there, or set UPCAST_PYTHON")
        sys.exit(1)
    except KeyboardInterrupt:
        _say("error: the push was interrupted. The same command goes on with it")
        sys.exit(75)
