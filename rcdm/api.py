"""The public names. Import them from `rcdm`."""

from rcdm.base import limits
from rcdm.base.cluster import Cluster
from rcdm.base.exceptions import BadInput, RunFailed
from rcdm.base.noise import Noise, seeded_torch
from rcdm.compression.result import Compressed
from rcdm.config.options import Component, Source, option, runtime
from rcdm.core.checkpoint import load, locate
from rcdm.core.condition import Condition
from rcdm.core.controller import Briefing, Corrector, Decision, GuidanceController, Knowledge, branches, guide, mix
from rcdm.core.data import Data, Dataset, Summary
from rcdm.core.error_model import ErrorModel, OutputFault
from rcdm.core.frechet import frechet_distance
from rcdm.core.metric import Batch, Judgement, Metric, Reference, Scorer
from rcdm.core.model import Decoder, Model, Pretrained
from rcdm.core.moments import Moments
from rcdm.core.predictor import Architecture, NoisePredictor
from rcdm.core.process.base import Estimate, Process, instant
from rcdm.core.process.continuous import ContinuousProcess
from rcdm.core.process.gaussian import GaussianProcess, Units
from rcdm.core.process.tokens import TokenProcess
from rcdm.core.program import Program
from rcdm.core.query import Network, Query, per_sample
from rcdm.core.sampler import Move, Sampler, Step, Trials
from rcdm.core.setting import Setting
from rcdm.core.signature import Signature, rms
from rcdm.core.space import BINARY, Space
from rcdm.diagnosis.probing import Observation, observe
from rcdm.diagnosis.verdict import Diagnosis
from rcdm.repairs.fitting import fit_repair
from rcdm.repairs.repair import Repair
from rcdm.runs.runner import run
from rcdm.sampling.generation import Generation, Samples, batches, record_signature
from rcdm.sampling.loop import reverse
from rcdm.serving.controllers import Fitted, Repairer
from rcdm.serving.service import NetworkChanged
from rcdm.tasks.compressing import compress
from rcdm.tasks.diagnosing import diagnose
from rcdm.tasks.estimating import estimate
from rcdm.tasks.networks import with_network
from rcdm.tasks.repairing import repair, sample
from rcdm.training.options import Train
from rcdm.training.run import train
from rcdm.training.sharing import save

__all__ = [
    "BINARY",
    "Architecture",
    "BadInput",
    "Batch",
    "Briefing",
    "Cluster",
    "Component",
    "Compressed",
    "Condition",
    "ContinuousProcess",
    "Corrector",
    "Data",
    "Dataset",
    "Decision",
    "Decoder",
    "Diagnosis",
    "ErrorModel",
    "Estimate",
    "Fitted",
    "GaussianProcess",
    "Generation",
    "GuidanceController",
    "Judgement",
    "Knowledge",
    "Metric",
    "Model",
    "Moments",
    "Move",
    "Network",
    "NetworkChanged",
    "Noise",
    "NoisePredictor",
    "Observation",
    "OutputFault",
    "Pretrained",
    "Process",
    "Program",
    "Query",
    "Reference",
    "Repair",
    "Repairer",
    "RunFailed",
    "Sampler",
    "Samples",
    "Scorer",
    "Setting",
    "Signature",
    "Source",
    "Space",
    "Step",
    "Summary",
    "TokenProcess",
    "Train",
    "Trials",
    "Units",
    "batches",
    "branches",
    "compress",
    "diagnose",
    "estimate",
    "fit_repair",
    "frechet_distance",
    "guide",
    "instant",
    "limits",
    "load",
    "locate",
    "mix",
    "observe",
    "option",
    "per_sample",
    "record_signature",
    "repair",
    "reverse",
    "rms",
    "run",
    "runtime",
    "sample",
    "save",
    "seeded_torch",
    "train",
    "with_network",
]
