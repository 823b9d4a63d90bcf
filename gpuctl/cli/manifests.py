"""`gpuctl manifests`."""

import click


@click.command()
@click.option("--only", type=click.Choice(["crds", "scheduler-config"]), required=True)
@click.option("--extender-url", default="http://127.0.0.1:8878")
def manifests(only: str, extender_url: str) -> None:
    """Print everything that a cluster needs, for `kubectl apply -f -`."""
    import yaml

    from gpuctl.install.crds import crds
    from gpuctl.install.scheduler import scheduler_config

    objects = crds() if only == "crds" else [scheduler_config(extender_url)]
    click.echo(yaml.safe_dump_all(objects, sort_keys=False), nl=False)
