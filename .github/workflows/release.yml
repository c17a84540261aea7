# A tag vVERSION pushes the images, and publishes the chart and the plugin. See "Making a release" in docs/install.md.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  binaries:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - name: Stop early if the images have nowhere to go
        if: env.REGISTRY == ''
        run: |
          echo "::error::Set the repository variable REGISTRY, such as registry.example/slurm-injector"
          exit 1
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: deploy/release/binaries.sh target/binaries
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.runner }}
          path: target/binaries
          if-no-files-found: error
          retention-days: 7

  publish:
    needs: binaries
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      RELEASE_TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          path: target/binaries
          merge-multiple: true
      # Before any push, since it refuses a tag that is not the chart's version.
      - run: deploy/release/assets.sh target/binaries target/assets
        env:
          HOMEPAGE: ${{ github.server_url }}/${{ github.repository }}
      - name: Log in to the registry
        run: |
          buildah login --username "${USERNAME:?set the secret REGISTRY_USERNAME}" --password-stdin "${REGISTRY%%/*}" \
            <<<"${PASSWORD:?set the secret REGISTRY_PASSWORD}"
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
      - run: deploy/images.sh
        env:
          BUILDER: buildah
          BINARIES: target/binaries
          PLATFORMS: linux/amd64,linux/arm64
      - run: gh release create "$RELEASE_TAG" --verify-tag --generate-notes target/assets/*
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
