"""Dynamic quantisation in PyTorch."""


def fake_quantize(x):
    """What DynamicQuantizeLinear makes of `x`, as floats, with the identity as the derivative of rounding."""
    low = x.min().clamp(max=0)
    scale = (x.max().clamp(min=0) - low) / 255
    zero = (-low / scale).round().detach()
    levels = (x / scale).round().detach() + zero
    clamped = levels.clamp(0, 255)
    return (clamped - zero + (clamped == levels) * (x / scale - (x / scale).detach())) * scale
