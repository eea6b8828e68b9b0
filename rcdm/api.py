"""The public names. Import them from `rcdm`."""

from rcdm.checkpoint import load, locate, save
from rcdm.cluster import Cluster
from rcdm.console import progress
from rcdm.controller import Briefing, Corrector, Decision, GuidanceController, Knowledge, branches, guide, mix
from rcdm.data import Data, Dataset, Moments, Summary
from rcdm.diagnosis import Diagnosis, diagnose
from rcdm.exceptions import BadInput, RunFailed, suggest
from rcdm.faults import ErrorModel, OutputFault
from rcdm.frechet import RunningMoments, frechet_distance, precision_recall
from rcdm.loop import Step, reverse
from rcdm.metric import Batch, Metric, Reference, Scorer
from rcdm.model import Model
from rcdm.muon import Muon
from rcdm.noise import Noise, seeded_torch
from rcdm.options import Component, Source, option, runtime
from rcdm.predictor import Architecture, Network, NoisePredictor, Pretrained, Query, per_sample
from rcdm.process.base import Estimate, Process, instant
from rcdm.process.continuous import ContinuousProcess
from rcdm.process.gaussian import GaussianProcess
from rcdm.process.tokens import TokenProcess
from rcdm.runs.runner import run
from rcdm.sampler import Move, Sampler
from rcdm.sampling import Generation, Samples, batches, brief, record_signature, sample
from rcdm.signature import ANCHORS, Probes, Signature, rms
from rcdm.space import BINARY, Space
from rcdm.storage import digest, file_digest, replacing
from rcdm.tensor_files import nest, reading_tensors, under, write_tensors
from rcdm.trainer import Train
from rcdm.training import train

__all__ = [
    "ANCHORS",
    "BINARY",
    "Architecture",
    "BadInput",
    "Batch",
    "Briefing",
    "Cluster",
    "Component",
    "ContinuousProcess",
    "Corrector",
    "Data",
    "Dataset",
    "Decision",
    "Diagnosis",
    "ErrorModel",
    "Estimate",
    "GaussianProcess",
    "Generation",
    "GuidanceController",
    "Knowledge",
    "Metric",
    "Model",
    "Moments",
    "Move",
    "Muon",
    "Network",
    "Noise",
    "NoisePredictor",
    "OutputFault",
    "Pretrained",
    "Probes",
    "Process",
    "Query",
    "Reference",
    "RunFailed",
    "RunningMoments",
    "Sampler",
    "Samples",
    "Scorer",
    "Signature",
    "Source",
    "Space",
    "Step",
    "Summary",
    "TokenProcess",
    "Train",
    "batches",
    "branches",
    "brief",
    "diagnose",
    "digest",
    "file_digest",
    "frechet_distance",
    "guide",
    "instant",
    "load",
    "locate",
    "mix",
    "nest",
    "option",
    "per_sample",
    "precision_recall",
    "progress",
    "reading_tensors",
    "record_signature",
    "replacing",
    "reverse",
    "rms",
    "run",
    "runtime",
    "sample",
    "save",
    "seeded_torch",
    "suggest",
    "train",
    "under",
    "write_tensors",
]
