"""An optimizer written in plain torch, beside torch's own fused one."""
