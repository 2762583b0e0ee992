"""The `method` section of a CardiacNet config. The defaults are the released network's sizes."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from echo_pretrain.data.config import Inputs
from echo_pretrain.methods.base import MethodConfig
from echo_pretrain.nets.clip_autoencoder import Design, total_stride
from echo_pretrain.settings import Section
from shards.errors import UserError


class LossWeights(Section):
    cycle: NonNegativeFloat = Field(10.0, description="Eq. 1: there and back gives the clip again.")
    identity: NonNegativeFloat = Field(0.0, description="A generator keeps a clip of the class it draws.")
    commitment: NonNegativeFloat = Field(0.25, description="Eq. 3: features stay near their codes.")
    transport: NonNegativeFloat = Field(5.0, description="Eq. 5: the banks move apart.")
    centroid: NonNegativeFloat = Field(5.0, description="Eq. 7: each bank stays together.")
    adversarial: NonNegativeFloat = Field(0.01, description="Eq. 9: drawn clips pass for real ones.")


class CardiacNetConfig(MethodConfig):
    design: Design = Field("paper", description="paper: the released layers. fast: the ones made for speed.")
    widths: tuple[PositiveInt, ...] = Field(
        (64, 128, 128, 256, 256), min_length=1, description="A generator's channels at each resolution."
    )
    discriminator_widths: tuple[PositiveInt, ...] = Field(
        (64, 128, 256, 512), min_length=1, description="A discriminator's channels at each layer."
    )
    mask_patch: PositiveInt = Field(8, description="Side of a masked patch, in pixels.")
    mask_min: float = Field(0.35, ge=0, lt=1, description="Least share of a clip's patches to hide.")
    mask_max: float = Field(0.55, ge=0, lt=1, description="Greatest share of a clip's patches to hide.")
    codes: PositiveInt = Field(2048, description="Entries in each codebook.")
    bank: PositiveInt = Field(256, description="Clips in each memory bank.")
    decay: float = Field(0.99, ge=0, lt=1, description="Of the codebooks' and centroids' moving averages.")
    banks_from: Literal["a", "both"] = Field(
        "a",
        description="a: encoder A sees both classes, unmasked. both: each its own class, as in the paper.",
    )
    margin: float = Field(
        2.5, gt=0, le=4, description="The transport distance that is enough; 4 is the most."
    )
    matching: Literal["sort", "sinkhorn"] = Field("sort", description="How Eq. 6 is solved; sort is exact.")
    tube: PositiveInt = Field(16, description="Side of the local discriminator's regions, in pixels.")
    redrawn_pairs: PositiveInt | None = Field(
        None, description="Pairs of a micro-batch that are redrawn; the rest only feed the banks. null: all."
    )
    weights: LossWeights = LossWeights()

    cdc: bool = Field(True, description="Table 4. False switches off position_code and transport.")
    cdd: bool = Field(True, description="Table 4. False switches off global_cdd and local_cdd.")
    position_code: bool = Field(True, description="Table 5: a learned code for each frame.")
    transport: bool = Field(True, description="Table 5: the banks, with the transport and centroid losses.")
    global_cdd: bool = Field(True, description="Table 6: judge single frames and whole clips.")
    local_cdd: bool = Field(True, description="Table 6: judge each region through the clip.")

    def get_min_micro_batch(self) -> int:
        return max(4, 2 * (self.redrawn_pairs or 0))

    def check(self, inputs: Inputs, micro_batch: int) -> None:
        """Refuse sizes that do not fit each other."""
        size, stride = inputs.size, total_stride(self.design, self.widths)
        divisors = {
            f"the encoder's stride, {stride}": stride,
            f"method.mask_patch={self.mask_patch}": self.mask_patch,
        }
        judged = {f"data.size={size}": size} if self.cdd and self.global_cdd else {}
        if self.cdd and self.local_cdd:
            divisors[f"method.tube={self.tube}"] = judged[f"method.tube={self.tube}"] = self.tube
        for name, divisor in divisors.items():
            if size % divisor:
                raise UserError(f"data.size={size} must be a multiple of {name}.")
        for name, side in judged.items():
            if self.design == "fast" and side < (least := total_stride("fast", self.discriminator_widths)):
                raise UserError(
                    f"{name} is less than the discriminator's stride, {least}. "
                    "Raise it, or give fewer method.discriminator_widths."
                )
        if self.mask_min > self.mask_max:
            raise UserError(
                f"method.mask_min={self.mask_min} must not exceed method.mask_max={self.mask_max}."
            )
        if not (self.cdc and self.transport):
            return
        if self.banks_from == "both" and self.redrawn_pairs == 1:
            raise UserError("method.banks_from=both needs method.redrawn_pairs of 2 or more.")
        if micro_batch < 4:
            raise UserError(
                f"train.micro_batch={micro_batch} is too small: the transport loss compares at least two "
                "normal clips with two abnormal ones. Make it 4 or more."
            )
