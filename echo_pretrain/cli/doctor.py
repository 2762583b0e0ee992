import sys

from echo_pretrain.cli import USER_MISTAKE


def doctor(*config: str, timeout: float = 300) -> None:
    """Try the installation, the device, the decoders and the data; under a launcher, also the network.

    Example: `srun echo-pretrain doctor edmae data.path=data run.dir=runs/first`

    Args:
        config: Optional: a config and key=value changes to it, as for pretrain; or data.path=DATA alone.
        timeout: The seconds to wait for the other ranks.
    """
    from echo_pretrain.cluster.doctor import Finding, examine

    def show(findings: list[Finding]) -> None:
        for name, text, failed in findings:
            print(f"{'FAIL' if failed else 'ok':4}  {name:10}  {text}", flush=True)

    if not examine(config, timeout, show):
        sys.exit(USER_MISTAKE)
