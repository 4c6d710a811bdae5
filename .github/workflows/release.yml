# A tag vX.Y.Z publishes the image and attaches the chart to a release. CONTRIBUTING.md lists what it needs.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    env:
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Package the chart
        run: scripts/package-chart "$GITHUB_REF_NAME" "$REPOSITORY" build
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Build and push the image
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REPOSITORY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$REPOSITORY:${GITHUB_REF_NAME#v}" --push .
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes build/hami-plugin-*.tgz
