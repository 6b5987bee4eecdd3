"""The protocols. Each is one object that holds all the rules in which benchmarks differ."""

from gpucoco.protocols.coco import Figure, Protocol, cap_label
from gpucoco.protocols.crowdpose import CrowdPose
from gpucoco.protocols.lvis import Lvis
from gpucoco.protocols.ultralytics import Ultralytics
from gpucoco.protocols.voc import Voc, Voc07
from gpucoco.protocols.wholebody import WHOLE_BODY

__all__ = ["PROTOCOLS", "Figure", "Protocol", "cap_label"]

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (Protocol(), Lvis(), Voc(), Voc07(), Ultralytics(), CrowdPose(), *WHOLE_BODY)
}
