"""SiLU of the gate, times the up values, quantised to fp8."""
