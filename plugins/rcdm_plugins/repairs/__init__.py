"""The parts that a repair is made of."""

COMPONENTS: dict[str, str] = {}
