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
    """One specialisation of `Wgmma<N, A, B>` in ptx.cuh. With `fours`, it has `four_from_shared` instead."""

    n: int
    a: torch.dtype
    b: torch.dtype
    fours: bool = False

    def source(self) -> str:
        both = ["A_MN_MAJOR", "B_MN_MAJOR"]
        if self.fours:
            steps = [([f'"l"(a[{i}])'], f'"l"(b[{i}])') for i in range(4)]
            methods = self._method("four_from_shared", "const u64* a, const u64* b", steps, both)
        else:
            registers = [f'"r"(a[{i}])' for i in range(4)]
            methods = self._method("from_shared", "u64 a, u64 b", [(['"l"(a)'], '"l"(b)')], both)
            methods += self._method("from_registers", "const u32* a, u64 b", [(registers, '"l"(b)')], both[1:])
        return f"template <> struct Wgmma<{self.n}, {CUDA_TYPES[self.a]}, {CUDA_TYPES[self.b]}> {{\n{methods}}};\n"

    def _method(self, name: str, parameters: str, steps: list[tuple[list[str], str]], transposes: list[str]) -> str:
        """One asm statement, with a wgmma for the A and B inputs of each step."""
        count, inputs = self.n // 2, []

        def operand(constraint: str) -> str:
            inputs.append(constraint)
            return f"%{count + len(inputs) - 1}"

        types = f"f32.{CUDA_TYPES[self.a]}.{CUDA_TYPES[self.b]}"
        opcode = f"wgmma.mma_async.sync.aligned.m64n{self.n}k{32 // self.a.itemsize}.{types}"
        sums = f"{{{', '.join(f'%{i}' for i in range(count))}}}"
        text = ".reg .pred p; setp.ne.b32 p, " + operand('"r"(int(accumulate))') + ", 0;"
        # FP8 operands are always K-major, and their instruction has no flags.
        flags = [operand(f'"n"(int({flag}))') for flag in transposes if self.a.itemsize > 1]
        for i, (a_inputs, b_input) in enumerate(steps):
            a = ", ".join(map(operand, a_inputs))
            operands = [
                sums,
                a if len(a_inputs) == 1 else f"{{{a}}}",
                operand(b_input),
                "1" if i else "p",
                "1, 1",
                *flags,
            ]
            text += f" {opcode} {', '.join(operands)};"
        outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
        return f"""    template <{", ".join(f"bool {flag}" for flag in transposes)}>
    static INLINE void {name}(float* d, {parameters}, bool accumulate) {{
        asm volatile("{{ {text} }}" : {outputs} : {", ".join(inputs)});
    }}
"""
