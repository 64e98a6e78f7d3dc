"""The instruction sets that a C compiler may emit by itself, and how to detect each at run time.

Those that need an intrinsic, such as AES and RDRAND, are left out: no kernel uses them,
and virtual machines often hide them.
"""

from typing import NamedTuple


class CpuFeature(NamedTuple):
    """It is present if `value & mask >= minimum`, where `word` says which value.

    On x86-64 that is a register after CPUID for `leaf` and `subleaf`, and the system must also
    have enabled the registers whose bits are in `xcr0`. On AArch64 it is HWCAP or HWCAP2.
    """

    name: str
    leaf: int
    subleaf: int
    word: int
    mask: int
    minimum: int
    xcr0: int


_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _APX = 0x06, 0xE6, 1 << 19  # Bits of XCR0.
_EXTENDED = 0x8000_0001


def _x86(leaf: int, subleaf: int, word: int, xcr0: int, **bits: int) -> dict[str, CpuFeature]:
    return {
        f"__{name}__": CpuFeature(name, leaf, subleaf, word, 1 << bit, 1 << bit, xcr0)
        for name, bit in bits.items()
    }


def _arm(word: int, **bits: int) -> dict[str, CpuFeature]:
    return {
        f"__ARM_FEATURE_{name}": CpuFeature(name, 0, 0, word, 1 << bit, 1 << bit, 0)
        for name, bit in bits.items()
    }


# By the macro that the compiler defines when it may use the feature.
FEATURES = {
    **_x86(1, 0, _ECX, 0, SSE3=0, SSSE3=9, SSE4_1=19, SSE4_2=20, MOVBE=22, POPCNT=23),
    **_x86(1, 0, _ECX, _YMM, AVX=28, FMA=12, F16C=29),
    **_x86(7, 0, _EBX, _YMM, AVX2=5),
    **_x86(7, 0, _EBX, 0, BMI=3, BMI2=8),
    **_x86(7, 0, _ECX, 0, GFNI=8),
    **_x86(7, 0, _EBX, _ZMM, AVX512F=16, AVX512DQ=17, AVX512IFMA=21, AVX512ER=27),
    **_x86(7, 0, _EBX, _ZMM, AVX512CD=28, AVX512BW=30, AVX512VL=31),
    **_x86(7, 0, _ECX, _ZMM, AVX512VBMI=1, AVX512VBMI2=6, AVX512VNNI=11),
    **_x86(7, 0, _ECX, _ZMM, AVX512BITALG=12, AVX512VPOPCNTDQ=14),
    **_x86(7, 0, _EDX, _ZMM, AVX512FP16=23),
    **_x86(7, 1, _EAX, _ZMM, AVX512BF16=5),
    **_x86(7, 1, _EAX, _YMM, AVXVNNI=4, AVXIFMA=23),
    **_x86(7, 1, _EDX, _YMM, AVXVNNIINT8=4, AVXNECONVERT=5, AVXVNNIINT16=10),
    **_x86(7, 1, _EDX, _APX, APX_F=21),
    "__AVX10_2__": CpuFeature("AVX10_2", 0x24, 0, _EBX, 0xFF, 2, _ZMM),
    **_x86(_EXTENDED, 0, _ECX, 0, LAHF_SAHF=0, LZCNT=5, SSE4A=6, TBM=21),
    **_x86(_EXTENDED, 0, _ECX, _YMM, XOP=11, FMA4=16),
    **_arm(0, CRC32=7, ATOMICS=8, FP16_SCALAR_ARITHMETIC=9, FP16_VECTOR_ARITHMETIC=10, QRDMX=12),
    **_arm(0, JCVT=13, COMPLEX=14, RCPC=15, SHA3=17, DOTPROD=20, SVE=22, FP16_FML=23),
    **_arm(1, SVE2=1, FRINT=8, MATMUL_INT8=13, BF16_VECTOR_ARITHMETIC=14),
}
