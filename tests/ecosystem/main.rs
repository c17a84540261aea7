//! The manual's recipes, run by their real controllers. `make test-ecosystem` installs those and runs this.
//!
//! `programs.sh` lists the programs that each module of tests needs.
#![cfg(test)]

mod airflow;
mod built_in;
mod jobset;
mod jupyterhub;
mod kueue;
mod kueue_and_trainer;
mod lws;
mod manual;
mod members;
mod mpi;
mod nvidia;
mod nvidia_autodetect;
mod nvidia_cdi;
mod nvidia_crio;
mod nvidia_dra;
mod nvidia_runtime;
mod objects;
mod ray;
mod trainer;
mod training_operator;
