"""The wgmma wrappers, whose register lists C++ cannot spell."""

from typing import NamedTuple

import torch

CUDA_TYPES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}


class Wgmma(NamedTuple):
    """One specialisation of `Wgmma<N, A, B>` in ptx.cuh."""

    n: int
    a: torch.dtype
    b: torch.dtype

    def source(self) -> str:
        count, a, b = self.n // 2, CUDA_TYPES[self.a], CUDA_TYPES[self.b]
        opcode = f"wgmma.mma_async.sync.aligned.m64n{self.n}k{32 // self.a.itemsize}.f32.{a}.{b}"
        outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))

        def statement(a_inputs: list[str], transposes: list[str]) -> str:
            if self.a.itemsize == 1:  # FP8 operands are always K-major
                transposes = []
            inputs = [*a_inputs, '"l"(b)', '"r"(int(accumulate))', *(f'"n"(int({name}))' for name in transposes)]
            numbers = [f"%{i}" for i in range(count + len(inputs))]
            a_operand = ", ".join(numbers[count : count + len(a_inputs)])
            b_operand, accumulate, *flags = numbers[count + len(a_inputs) :]
            operands = [
                f"{{{', '.join(numbers[:count])}}}",
                a_operand if len(a_inputs) == 1 else f"{{{a_operand}}}",
                b_operand,
                "p, 1, 1",
                *flags,
            ]
            text = f"{{ .reg .pred p; setp.ne.b32 p, {accumulate}, 0; {opcode} {', '.join(operands)}; }}"
            return f'asm volatile("{text}" : {outputs} : {", ".join(inputs)});'

        return f"""template <> struct Wgmma<{self.n}, {a}, {b}> {{
    template <bool A_MN_MAJOR, bool B_MN_MAJOR>
    static INLINE void from_shared(float* d, u64 a, u64 b, bool accumulate) {{
        {statement(['"l"(a)'], ["A_MN_MAJOR", "B_MN_MAJOR"])}
    }}
    template <bool B_MN_MAJOR>
    static INLINE void from_registers(float* d, const u32* a, u64 b, bool accumulate) {{
        {statement([f'"r"(a[{i}])' for i in range(4)], ["B_MN_MAJOR"])}
    }}
}};
"""
