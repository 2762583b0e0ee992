"""The arguments of `pretrain` for a quick CardiacNet on the `small_data` fixture."""

SMALL_CARDIACNET = [
    *("cardiacnet-tiny", "data.domain=asd", "data.size=16", "data.resize=20", "method.tube=8"),
    *("method.widths=[8,8]", "method.discriminator_widths=[4,8]", "method.codes=16", "method.bank=10"),
    *("optim.warmup=2", "optim.lr=1e-3", "train.steps=5", "train.global_batch=8", "train.micro_batch=4"),
    *("train.precision=fp32", "train.log_every=1"),
]
