"""The slots of ExecuTorch's `program.fbs` and `flat_tensor.fbs`. A union takes two."""

from enum import IntEnum

ProgramField = IntEnum(
    "ProgramField",
    "VERSION PLANS INLINE_CONSTANTS INLINE_BLOBS SEGMENTS CONSTANTS INITIAL_STATES NAMED_DATA",
    start=0,
)
DataFileField = IntEnum("DataFileField", "VERSION SEGMENTS NAMED_DATA", start=0)
SegmentField = IntEnum("SegmentField", "OFFSET SIZE", start=0)
SubsegmentsField = IntEnum("SubsegmentsField", "SEGMENT OFFSETS", start=0)
NamedField = IntEnum("NamedField", "KEY SEGMENT LAYOUT", start=0)
LayoutField = IntEnum("LayoutField", "TYPE SIZES DIM_ORDER", start=0)
PlanField = IntEnum(
    "PlanField", "NAME TREES VALUES INPUTS OUTPUTS CHAINS OPERATORS DELEGATES", start=0
)
TreesField = IntEnum("TreesField", "INPUTS OUTPUTS", start=0)
ChainField = IntEnum("ChainField", "INPUTS OUTPUTS INSTRUCTIONS", start=0)
OperatorField = IntEnum("OperatorField", "NAME OVERLOAD", start=0)
DelegateField = IntEnum("DelegateField", "BACKEND BLOB", start=0)
BlobField = IntEnum("BlobField", "LOCATION INDEX", start=0)
UnionField = IntEnum("UnionField", "KIND BODY", start=0)  # of an instruction or a value
CallField = IntEnum("CallField", "CALLEE ARGS", start=0)
MoveField = IntEnum("MoveField", "SOURCE DESTINATION", start=0)
TensorField = IntEnum(
    "TensorField",
    "TYPE STORAGE_OFFSET SIZES DIM_ORDER REQUIRES_GRAD DATA ALLOCATION LAYOUT DYNAMISM EXTRA",
    start=0,
)
AllocationField = IntEnum("AllocationField", "ARENA OFFSET_LOW OFFSET_HIGH", start=0)
ExtraField = IntEnum("ExtraField", "STATE_GROUP NAME LOCATION", start=0)
FIRST_FIELD = 0  # all that is read of a number, a string, a list, a jump or inline bytes

InstructionKind = IntEnum("InstructionKind", "KERNEL DELEGATE MOVE JUMP FREE")
ValueKind = IntEnum(
    "ValueKind", "NONE INT BOOL FLOAT TENSOR STRING INTS FLOATS BOOLS TENSORS OPTIONAL_TENSORS"
)
EXTERNAL_LOCATION = 1
# Where each file's header holds the start of its segments.
PROGRAM_SEGMENTS_AT, DATA_SEGMENTS_AT = 24, 32
