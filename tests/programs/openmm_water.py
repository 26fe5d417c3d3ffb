"""Simulates a box of water with OpenMM's CUDA platform, until it is killed or a minute has passed."""

import os
import time

import openmm
from openmm import app, unit

field = app.ForceField("tip3p.xml")
box = app.Modeller(app.Topology(), [])
box.addSolvent(field, boxSize=openmm.Vec3(3, 3, 3) * unit.nanometer)
system = field.createSystem(box.topology, nonbondedMethod=app.PME, constraints=app.HBonds)
integrator = openmm.LangevinMiddleIntegrator(300 * unit.kelvin, 1 / unit.picosecond, 0.001 * unit.picosecond)
context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("CUDA"))
context.setPositions(box.positions)
began = time.monotonic()
for round_number in range(10**6):
    integrator.step(100)
    if round_number == 100:
        print(f"running {os.getpid()}", flush=True)
    if time.monotonic() - began > 60:
        break
