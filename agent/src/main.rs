#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    slurm_agent::run().await
}
