//! What real programs make of our variables. `make test-frameworks` fetches the programs and runs this.
#![cfg(test)]

mod lightning;
mod open_mpi;
mod programs;
mod ray;
mod torchrun;
