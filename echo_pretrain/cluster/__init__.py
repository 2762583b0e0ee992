"""From one machine to many: Slurm, Kubernetes, sweeps, and the checks to run first."""
