"""The models, by the name that settings give."""

from gan.dcgan import Dcgan
from gan.pggan import Pggan
from gan.stylegan import Stylegan
from gan.training import Trainer

TRAINERS: dict[str, type[Trainer]] = {"pggan": Pggan, "dcgan": Dcgan, "stylegan": Stylegan}
