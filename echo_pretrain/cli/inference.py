"""`predict`, `embed` and `export`."""

from pathlib import Path
from typing import Literal

Precision = Literal["fp32", "bf16"]
Decoder = Literal["auto", "dali", "torchvision"]


def predict(
    model: str,
    inputs: list[str],
    /,
    *,
    out: Path,
    where: str | None = None,
    precision: Precision = "fp32",
    decoder: Decoder = "auto",
) -> None:
    """Run a model on DICOM, video or image files, or on a data set.

    Example: `echo-pretrain predict probes/view exam/ other/IM0001.dcm --out predictions`

    Args:
        model: The --out of a `probe` or a `finetune`.
        inputs: Files and folders of them, or one data set that `shard` wrote.
        out: A new folder for predictions.csv and any masks. It names the files, so only you can read it.
        where: Of a data set, only the clips that pass this filter, such as `split == test`.
        precision: Of the network. bf16 is faster where it is native.
        decoder: For a data set's frames, as `data.decoder`. auto is DALI where it is installed.
    """
    from echo_pretrain.data.decode import use_decoder
    from echo_pretrain.downstream.predict import predict as run_model

    with use_decoder(decoder):
        table = run_model(model, inputs, out, where, precision)
    failed = len(table) - table["error"].null_count
    print(f"Wrote {len(table) - failed:,} predictions to {out / 'predictions.csv'}.")
    if failed:
        print(f"{failed:,} could not be made. The `error` column says why.")


def embed(
    run: str,
    data: str,
    /,
    *,
    out: str,
    where: str | None = None,
    level: Literal["frame", "clip"] = "clip",
    pooling: Literal["mean", "max", "grid", "motion", "flat"] = "mean",
    weights: str | None = None,
    precision: Precision = "fp32",
    decoder: Decoder = "auto",
) -> None:
    """Write each clip's features, with its key, patient, split and labels, as Parquet.

    Example: `echo-pretrain embed runs/first data --out features.parquet`

    Args:
        run: A run folder, an encoder.safetensors file, or timm:NAME.
        data: A data set that `shard` wrote.
        out: The file to write.
        where: Only the clips that pass this filter, such as `view == A4C`.
        level: What one row is about.
        pooling: How the feature map becomes a vector.
        weights: A safetensors file for the model that RUN names as timm:NAME.
        precision: Of the encoder. bf16 is faster where it is native.
        decoder: As `data.decoder`. auto is DALI where it is installed.
    """
    from echo_pretrain.data.decode import use_decoder
    from echo_pretrain.downstream.embed import embed as write_features

    with use_decoder(decoder):
        rows, stills = write_features(run, data, out, where, level, pooling, weights, precision)
    print(f"Wrote {rows:,} rows." + f" A video encoder leaves out stills: {stills:,}." * bool(stills))


def export(run: str, /, *, out: str) -> None:
    """Write an encoder for timm, torchvision and ONNX, with a model card.

    Example: `echo-pretrain export runs/first --out exported`

    Args:
        run: A finished run, pretrained or fine-tuned, or an encoder.safetensors file.
        out: A new folder or URL.
    """
    from echo_pretrain.downstream.export import export as write_folder

    print(f"Wrote {', '.join(write_folder(run, out))} to {out}.")
