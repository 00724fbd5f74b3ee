"""The large products on sm_90, in Gluon: Triton cannot give warps different jobs there."""
