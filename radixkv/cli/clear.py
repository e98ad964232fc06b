"""Remove a model's blocks, a salt's, or all, from a sidecar's RAM and disk."""

import argparse

from radixkv.cli.options import add_endpoint
from radixkv.core.namespace import label_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_endpoint(parser)
    parser.add_argument("--model", help="only this model's, as it was named to `attach`")
    parser.add_argument("--salt", help="only this salt's")
    parser.add_argument("--all", action="store_true", help="everything")


def run(arguments: argparse.Namespace) -> int:
    from radixkv.sidecar.endpoint import Endpoint

    model, salt = label_bytes(arguments.model, "model"), label_bytes(arguments.salt, "salt")
    if arguments.all == (model is not None or salt is not None):
        raise ValueError("say what to clear: --model, --salt or both, or else --all")
    blocks = Endpoint.parse(arguments.store, arguments.token, arguments.tls_ca).clear(model, salt)
    print(f"Cleared {blocks:,} blocks.")
    return 0
