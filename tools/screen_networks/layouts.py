"""Where a synthetic screen puts its panes. Boxes are left, top, right and bottom, as fractions."""

from numpy.random import Generator

from shards.sector.layout import Content

Box = tuple[float, float, float, float]
Layout = list[tuple[Content, Box]]
FULL_FRAME: Box = (0, 0, 1, 1)


def sample_layout(rng: Generator, held_out: bool) -> Layout:
    """The `held_out` arrangements are never trained on, nor are their mirror images."""
    kind = rng.random()
    left, top, right, bottom = rng.uniform((0, 0, 0.76, 0.84), (0.24, 0.16, 1, 1))
    if kind < 0.42:
        content = Content.M_MODE if kind < 0.21 else Content.SPECTRUM
        area = (left / 2, top, 0.5 + right / 2, bottom)
        return (_arrange_held_out_strip if held_out else _arrange_strip)(rng, content, area)
    content = Content.RENDERING if kind < 0.5 else Content.TISSUE
    return (_arrange_held_out_panes if held_out else _arrange_panes)(rng, content, (left, top, right, bottom))


def _arrange_strip(rng: Generator, content: Content, area: Box) -> Layout:
    left, top, right, bottom = area
    kind = rng.random()
    split = rng.uniform(0.28, 0.62)
    if kind < 0.12:
        return [(content, FULL_FRAME if kind < 0.03 else (left, top * 2, right, bottom))]
    if kind < 0.34:
        inset = rng.uniform(0, 0.2)
        return [
            (Content.TISSUE, (left, top + inset, split - 0.01, bottom - inset * rng.uniform(0.5, 2))),
            (content, (split + 0.01, top + inset, right, bottom - inset / 2)),
        ]
    center = rng.normal(0.5, 0.06)
    half_width = rng.uniform(0.1, 0.3)
    return [
        (Content.TISSUE, (center - half_width, top * 0.7, center + half_width, split)),
        (content, (left, split + rng.uniform(0, 0.09), right, bottom)),
    ]


def _arrange_held_out_strip(rng: Generator, content: Content, area: Box) -> Layout:
    left, top, right, bottom = area
    split = rng.uniform(0.35, 0.55)
    strip = (content, (left, split + 0.04, right, bottom))
    match rng.integers(3):
        case 0:  # the strip above the fan
            return [(content, (left, top, right, split)), (Content.TISSUE, (0.3, split + 0.04, 0.7, bottom))]
        case 1:  # two fans above the strip
            return [*((Content.TISSUE, (x, top, x + 0.32, split)) for x in (0.16, 0.52)), strip]
    return [(Content.TISSUE, (0.66, top, 0.98, split)), strip]  # the fan in a corner


def _arrange_panes(rng: Generator, content: Content, area: Box) -> Layout:
    left, top, right, bottom = area
    kind = rng.random()
    gap = rng.uniform(0, 0.02)
    if kind < 0.24:
        return [(content, FULL_FRAME)]
    if kind < 0.82:
        return [(content, area)]
    columns = [(left / 2, 0.5 - gap), (0.5 + gap, 0.5 + right / 2)]
    middle = (top + bottom) / 2
    inset = rng.uniform(0, 0.2)
    rows = [(top + inset, bottom - inset)] if kind < 0.94 else [(top, middle - gap), (middle + gap, bottom)]
    boxes = [(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns]
    return [*((Content.TISSUE, box) for box in boxes[:-1]), (content, boxes[-1])]


def _arrange_held_out_panes(rng: Generator, content: Content, area: Box) -> Layout:
    left, top, right, bottom = area
    match rng.integers(3):
        case 0:  # one large pane beside two small ones
            small_panes = [(Content.TISSUE, (0.03, y, 0.3, y + 0.35)) for y in (0.14, 0.54)]
            return [*small_panes, (content, (0.33, top, 0.97, bottom))]
        case 1:  # one above the other
            return [(Content.TISSUE, (left, top, right, 0.5)), (content, (left, 0.52, right, bottom))]
    return [(content, (0.35, 0.25, 1, 1))]  # in a corner
