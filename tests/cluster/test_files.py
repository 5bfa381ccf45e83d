"""The files in cluster/, and the recipes that name them."""

import json
import os
import re
from dataclasses import replace
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml

from jobs.commands import COMMANDS
from jobs.recipe import SHIPPED, resolve
from llm.hardware import Hardware
from llm.model.config import GPTConfig, preset
from llm.nodes import types_in
from llm.rl.stages import workload
from llm.train.plan import Workload, make_plan
from llm.workers import fit
from serve.settings import ServeSettings

ROOT = Path(__file__).parents[2]
KUBERAY = {"raycluster": None, "rayjob": "rayClusterSpec", "rayservice": "rayClusterConfig"}
H100 = Hardware(cuda=True, threads=1, memory=85 * 10**9, dtype=torch.bfloat16, compiler=True)
QWEN3_8B = GPTConfig("qwen3", 151_936, 32_768, 4096, 36, 32, 8, 128, 12_288, tied=False)


def load(name):
    return yaml.safe_load((ROOT / name).read_text())


def cluster_spec(kind):
    spec = load(f"cluster/kuberay/{kind}.yaml")["spec"]
    return spec[KUBERAY[kind]] if KUBERAY[kind] else spec


def node_types(name):
    """As Ray's autoscaler reads the file."""
    from ray.autoscaler._private.kuberay import autoscaling_config

    if "kuberay" not in name:
        return types_in(load(name))
    resource = {"metadata": {"name": "a", "namespace": "b"}, "spec": cluster_spec(Path(name).stem)}
    return types_in(autoscaling_config._derive_autoscaling_config_from_ray_cr(resource))


def closed(schema):
    """Kubernetes drops a misspelt field. Here it is an error."""
    if isinstance(schema, dict):
        schema = {key: closed(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            return schema | {"additionalProperties": False}
    return schema


@pytest.mark.parametrize("kind", KUBERAY)
def test_a_kuberay_file_is_valid(kind):
    if not (folder := os.environ.get("KUBERAY_CRDS")):
        pytest.skip("set KUBERAY_CRDS to KubeRay's ray-operator/config/crd/bases")
    definition = yaml.load(Path(folder, f"ray.io_{kind}s.yaml").read_text(), yaml.CSafeLoader)
    (version,) = (v for v in definition["spec"]["versions"] if v["name"] == "v1")
    jsonschema.validate(
        load(f"cluster/kuberay/{kind}.yaml"), closed(version["schema"]["openAPIV3Schema"])
    )


@pytest.mark.parametrize("kind", KUBERAY)
def test_a_kuberay_cluster_is_private_and_starts_with_no_gpu(kind):
    spec = cluster_spec(kind)
    assert f"ray=={spec['rayVersion']}\n" in (ROOT / "requirements.txt").read_text()
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert "gpu" not in json.dumps(spec["headGroupSpec"])
    assert all(group["minReplicas"] == 0 for group in spec["workerGroupSpecs"])
    assert spec["authOptions"]["mode"] == "token"


def test_the_job_and_the_service_give_valid_settings():
    from ray.serve.schema import ServeDeploySchema

    _, command, *flags = load("cluster/kuberay/rayjob.yaml")["spec"]["entrypoint"].split()
    assert resolve(COMMANDS[command].parse(flags), check_inputs=False)
    config = yaml.safe_load(load("cluster/kuberay/rayservice.yaml")["spec"]["serveConfigV2"])
    settings = ServeSettings(**ServeDeploySchema(**config).applications[0].args)
    assert fit(settings.replicas, node_types("cluster/kuberay/rayservice.yaml"), "").most == 8


@pytest.mark.parametrize("name", ["aws", "local"])
def test_a_launcher_file_is_valid(name):
    schema = json.loads((resources.files("ray") / "autoscaler" / "ray-schema.json").read_text())
    config = load(f"cluster/{name}.yaml")
    jsonschema.validate(config, schema)
    assert "spot" not in json.dumps(config["available_node_types"][config["head_node_type"]])


@pytest.mark.parametrize(
    "recipe", [f for f in SHIPPED.iterdir() if "Fits" in f.read_text()], ids=lambda f: f.stem
)
def test_a_recipe_resolves_as_its_header_says_and_fits_its_cluster(recipe):
    text = recipe.read_text()
    types = node_types(re.search(r"Fits (\S+\.yaml)", text)[1])
    flags = re.search(r" run (.*--out.*)", text)[1].split()
    stages = resolve(COMMANDS["run"].parse(flags), check_inputs=False)
    trained = [stage for stage in stages if hasattr(stage.settings, "workers")]
    assert trained
    for stage in trained:
        name, settings = stage.command.name, stage.settings
        workers = fit(settings.workers, types, "--workers")
        assert workers.gpu
        assert str(settings.workers).endswith(str(workers.most))
        config = preset(settings.model, 65_536) if name == "pretrain" else QWEN3_8B
        length = settings.length_for(config.context)
        work = Workload(length, length * (2 if name == "reward" else 1), 1e9, ragged=False)
        if name in ("ppo", "grpo"):
            work = workload(settings, config, length, 1e9, workers.least, H100)
        assert make_plan(replace(settings, offload=False), config, work, workers, H100)
