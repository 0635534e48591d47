"""Where a library lies in a file, and the slots of `native.fbs`."""

from __future__ import annotations

from enum import IntEnum

KEY_PREFIX = "vkdelegate.native/"
MAGIC = b"VKDN"
VERSION = 2
ALIGNMENT = 64
IDENTIFIER = b"VKDL"

PatternField = IntEnum(
    "PatternField",
    "VENDOR DRIVER DRIVER_VERSION_BELOW NAME_PREFIX IS_SOFTWARE SMALLEST_SUBGROUP CAN_REQUIRE_FULL "
    "HAS_FAST_MIXED_DOT",
    start=0,
)
ConditionField = IntEnum("ConditionField", "WHEN NEEDS REASON", start=0)
NeedsField = IntEnum(
    "NeedsField",
    "MAX_INVOCATIONS MAX_SHARED_BYTES MAX_GROUPS MAX_BUFFERS MAX_BINDING_BYTES "
    "MAX_ALLOCATION_BYTES SUBGROUP_SIZE FRAGMENT FRAGMENT_CONVERSIONS INT8_FRAGMENT PACKED_DOT "
    "CONDITIONS FLOAT_CONTROLS UNIFIED_MEMORY HALF_ARITHMETIC",
    start=0,
)
PipelineField = IntEnum("PipelineField", "MODULE SLOTS CONSTANTS SUBGROUP_SIZE IS_SLICED", start=0)
ResidentField = IntEnum("ResidentField", "KIND SIZE NAME DATA_KEY DATA_SIZE PREPACK", start=0)
TemplateField = IntEnum("TemplateField", "WORDS HOLES COLUMNS CELLS", start=0)
DelegateField = IntEnum("DelegateField", "KEY_LENGTH KEYS VARIANTS TEMPLATES SIZES", start=0)
RungField = IntEnum("RungField", "NAME TARGET NEEDS RESIDENTS DELEGATES", start=0)
ParameterField = IntEnum(
    "ParameterField", "NAME DTYPE IS_NUMBER LEAST MOST PORT SOURCE TIES", start=0
)
MethodField = IntEnum("MethodField", "NAME INPUTS OUTPUTS DELEGATE OBSTACLE", start=0)
LibraryField = IntEnum("LibraryField", "RUNGS MODULES PIPELINES MESSAGES METHODS", start=0)
ModuleField = IntEnum("ModuleField", "SPIRV", start=0)
