# The public names. __init__.py reads this list, and imports each name on first use.
from .api import finetune as finetune
from .api import pretrain as pretrain
from .cli.script import flags as flags
from .cli.script import run_script as run_script
from .data.batch import MaskedBatch as MaskedBatch
from .data.collate import MaskingCollator as MaskingCollator
from .data.collate import Sample as Sample
from .data.collate import unmask as unmask
from .data.labeled.examples import Example as Example
from .data.labeled.examples import Prediction as Prediction
from .data.patches import Source
from .inference.model import Model as Model
from .inference.model_config import STARTER as STARTER
from .inference.predict import Predictor as Predictor
from .inference.predict import predict as predict
from .inference.render import render as render
from .inference.serialization import load as load
from .inference.serialization import save as save
from .models.blocks import Attention as Attention
from .models.blocks import AttentionContext as AttentionContext
from .models.blocks import Block as Block
from .models.config import DecoderConfig as DecoderConfig
from .models.config import EncoderConfig as EncoderConfig
from .models.config import TransformerConfig as TransformerConfig
from .models.encoder import Encoder as Encoder
from .models.mae import MaskedAutoencoder as MaskedAutoencoder
from .models.objectives import Objective as Objective
from .models.objectives import PixelLoss as PixelLoss
from .models.transformer import Tokens as Tokens
from .tasks import Task as Task
from .teachers.alignment import TeachingCollator as TeachingCollator
from .training.callbacks import Callback as Callback
from .training.finetuning.callbacks import BestModelCallback
from .training.finetuning.config import FinetuneConfig
from .training.finetuning.defaults import resolve_schedule, resolve_task_defaults
from .training.finetuning.multi_seed import run_seeds
from .training.finetuning.resolve import finetune_config
from .training.finetuning.setup import build_task_dataset, build_task_model, calibrate_pair_model, load_base_model
from .training.finetuning.splits import Splits, read_splits
from .training.loader import PackedLoader as PackedLoader
from .training.optim.muon import Muon as Muon
from .training.optim.parameter_groups import build_optimizer as build_optimizer
from .training.pretraining.callbacks import HeldOutLoss as HeldOutLoss
from .training.pretraining.callbacks import Pictures as Pictures
from .training.pretraining.callbacks import ProbeScores as ProbeScores
from .training.pretraining.callbacks import SaveModel as SaveModel
from .training.pretraining.config import PretrainConfig as PretrainConfig
from .training.pretraining.resolve import pretrain_config as pretrain_config
from .training.pretraining.setup import load_start as load_start
from .training.pretraining.setup import open_sources as open_sources
from .training.pretraining.setup import open_teachers as open_teachers
from .training.pretraining.setup import open_word_sources as open_word_sources
from .training.run import Run as Run
from .training.trainer import Trainer as Trainer
from .util.errors import UserError as UserError
