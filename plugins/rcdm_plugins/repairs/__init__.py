"""The parts that a repair is made of."""

COMPONENTS = {
    "affine": "exact:Offsets",
    "cache": "learned:Cache",
    "inputs": "exact:Inputs",
    "low-rank": "low_rank:LowRank",
    "refiner": "learned:Refining",
}
