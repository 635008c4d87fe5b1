"""Small convolutional networks with the parts of a U-Net, in two or three dims."""

from tests.support.models import model, normal


def filters(count, channels, rank, size=3, seed=0):
    return normal(count, channels, *[size] * rank, seed=seed, scale=(channels * size**rank) ** -0.5)


def same(rank):
    return f"pads={[1] * 2 * rank}"


def image(channels, rank):
    return f"float[n,{channels},{','.join('dhw'[-rank:])}]"


def unet(rank, width=16):
    """One level down and up again, with a skip connection and instance norms."""
    twos = f"strides={[2] * rank}"
    return model(
        f"""({image(1, rank)} x) => (y) {{
            a = Conv<{same(rank)}>(x, wa, bias)
            an = InstanceNormalization(a, gain, bias)  skip = LeakyRelu(an)
            b = Conv<{same(rank)}, {twos}>(skip, wb)  br = Relu(b)
            up = ConvTranspose<{twos}>(br, wu)
            both = Concat<axis=1>(up, skip)
            c = Conv<{same(rank)}>(both, wc, bias)
            cn = InstanceNormalization(c, gain, bias)  cr = LeakyRelu(cn)
            y = Conv(cr, wy) }}""",
        wa=filters(width, 1, rank),
        wb=filters(width, width, rank),
        wu=filters(width, width, rank, 2),
        wc=filters(width, 2 * width, rank),
        wy=filters(3, width, rank, 1),
        gain=1 + normal(width, scale=0.1),
        bias=normal(width, seed=1),
    )


def conv_then_norm(rank, attributes=None, channels=16, count=24, size=3, offset=0.0):
    return model(
        f"""({image(channels, rank)} x) => (y) {{
            c = Conv<{attributes or same(rank)}>(x, w, offset)
            y = InstanceNormalization(c, gain, bias) }}""",
        w=filters(count, channels, rank, size),
        offset=normal(count) + offset,
        gain=1 + normal(count, scale=0.1),
        bias=normal(count, seed=1),
    )
