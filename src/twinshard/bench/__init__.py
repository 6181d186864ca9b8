"""Races twinshard against FSDP, on real ranks or on one emulated rank of a large job."""
