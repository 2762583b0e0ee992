from pathlib import Path


def reconstruct(
    run: str, files: list[Path], /, *, out: Path, inception: Path | None = None, segmenter: str | None = None
) -> None:
    """Redraw cines as normal with a CardiacNet run, on a page that plays them beside their difference.

    Example: `echo-pretrain reconstruct runs/asd exam/IM0001.dcm exam/IM0002.dcm --out redrawn`

    Args:
        run: The folder of a CardiacNet run.
        files: DICOM or video files, or folders of them.
        out: A new folder for index.html and metrics.json. It names the files, so only you can read it.
        inception: The FID's Inception weights as a safetensors file, to report the FID too.
        segmenter: The --out of a `finetune` on masks, to report the Dice between input and reconstruction.
    """
    from echo_pretrain.downstream.frechet import FidInception
    from echo_pretrain.downstream.models import load_segmenter
    from echo_pretrain.downstream.reconstruct import reconstruct as redraw
    from echo_pretrain.engine.hardware import default_device

    features = FidInception(inception).to(default_device()) if inception else None
    segment = load_segmenter(segmenter, default_device()).label_frames if segmenter else None
    result = redraw(run, files, out, features=features, segment=segment)
    more = "".join(
        f", {name} {result[name.lower()]:.2f}" for name in ("FID", "Dice") if name.lower() in result
    )
    print(
        f"Redrew {len(result['clips'])} of {len(result['files'])} files: difference {result['l1']:.3f}{more}."
    )
    print(f"Open {out / 'index.html'}")
