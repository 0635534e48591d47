"""Makes a pipeline wrong on purpose."""

from array import array

ADD, SUBTRACT = 129, 131  # of floats, in SPIR-V


def subtracting(pipeline):
    words, at = array("I", pipeline.spirv), 5
    while at < len(words):
        if words[at] & 0xFFFF == ADD:
            words[at] += SUBTRACT - ADD
        at += words[at] >> 16
    return pipeline._replace(spirv=words.tobytes())
