"""What needs Google's APIs, but no pods."""

import sys

import pytest
from google.oauth2 import credentials

import tpu_nb
from tests.places import eventually, in_background
from tests.stand_ins.google_cloud.operations import REFUSALS
from tpu_nb.errors import SliceUnavailable, TpuError


@pytest.fixture(autouse=True)
def no_waiting_for_kubernetes(monkeypatch):
    """Its endpoints refuse connections here."""
    monkeypatch.setattr("tpu_nb._backends.kubernetes.api._RETRIES", False)


@pytest.fixture
def cluster(google):
    return tpu_nb.connect(google.target)


def creations(google):
    return sum(method == "POST" and path.endswith("/nodePools") for method, path in google.requests)


class TestConnect:
    @pytest.mark.parametrize(
        "target",
        [
            " GKE://Test-Project / us-west4 / Research/ ",
            "gke://projects/test-project/locations/us-west4/clusters/research",
        ],
    )
    def test_target_as_typed(self, google, target):
        assert google.target in repr(tpu_nb.connect(target))

    @pytest.mark.parametrize(
        ("target", "words"),
        [("gke://research", "PROJECT/LOCATION/CLUSTER"), ("gke://test-project/us-west4/x", "no cluster x")],
    )
    def test_wrong_target(self, google, target, words):
        with pytest.raises(TpuError, match=words):
            tpu_nb.connect(target)

    def test_given_credentials(self, google):
        token = google.issue_token()
        cluster = tpu_nb.connect(google.target, credentials=credentials.Credentials(token))
        assert google.tokens_issued == 1 and token not in repr(cluster)
        with pytest.raises(TpuError, match="load_credentials_from_file") as caught:
            tpu_nb.connect(google.target, credentials=token)
        assert token not in str(caught.value)

    def test_missing_sign_in_names_the_colab_call(self, google, monkeypatch, tmp_path):
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none.json"))
        monkeypatch.setitem(sys.modules, "google.colab", object())
        with pytest.raises(TpuError, match=r"from google.colab import auth; auth.authenticate_user\(\)"):
            tpu_nb.connect(google.target)

    def test_disabled_api(self, google):
        google.disabled.add("container")
        with pytest.raises(TpuError, match=r"(?s)services enable container\.googleapis\.com.*create_cluster"):
            tpu_nb.connect(google.target)

    def test_missing_role(self, google):
        google.denied.add("container.clusters.get")
        with pytest.raises(TpuError, match=r"--member=serviceAccount:\S+ --role=roles/container.clusterViewer"):
            tpu_nb.connect(google.target)

    def test_a_person_in_colab_is_a_user(self, google):
        google.denied.add("container.clusters.get")
        colabs = credentials.Credentials(google.issue_token())
        for email, member in (("ada@example.com", "user:ada@example.com"), ("default", "user:YOUR_EMAIL")):
            colabs.service_account_email = email
            with pytest.raises(TpuError, match=f"--member={member} "):
                tpu_nb.connect(google.target, credentials=colabs)

    def test_trouble_in_the_quota_project_names_that_one(self, google):
        paid_elsewhere = credentials.Credentials(google.issue_token(), quota_project_id="other")
        with pytest.raises(TpuError, match=r"set-quota-project test-project.*services enable \S+ --project=other$"):
            tpu_nb.connect(google.target, credentials=paid_elsewhere)
        google.denied.add("serviceusage.services.use")
        with pytest.raises(TpuError, match=r"add-iam-policy-binding other .*serviceUsageConsumer"):
            tpu_nb.connect(google.target, credentials=paid_elsewhere)


@pytest.mark.parametrize("generation", ["v3", "v4", "v5e", "v5p", "v6e", "tpu7x"])
def test_every_generation_is_provisioned_once(google, cluster, generation):
    single = f"{generation}-{4 if generation in ('v5e', 'v6e') else 8}"
    wanted = [(single, 1), (f"{generation}-32", 1), *([(f"{generation}-32", 3)] if generation != "v3" else [])]
    for shape, count in wanted * 2:
        assert cluster.provision(shape, count, workdir=None).num_slices == count
    assert creations(google) == len(google.pools) == 1 + wanted[-1][1]
    assert all(pool.initial_node_count == 0 and pool.locations == ["us-west4-a"] for pool in google.pools.values())
    assert len(google.policies) == (generation == "tpu7x")
    assert "create" not in cluster.plan(*wanted[-1]).gcloud


def test_each_capacity_gets_its_own_pool(google, cluster):
    google.add_reservation("booked")
    for capacity in ("on-demand", "spot", "flex-start", "reservation:booked"):
        cluster.provision("v6e-16", capacity=capacity, boot_disk="preloaded")
    configs = [pool.config for pool in google.pools.values()]
    assert [(it.spot, it.flex_start, list(it.reservation_affinity.values)) for it in configs] == [
        (False, False, []),
        (True, False, []),
        (False, True, []),
        (False, False, ["booked"]),
    ]
    assert configs[0].secondary_boot_disks[0].disk_image == "global/images/preloaded"


def test_added_pool_follows_those_that_exist(google, cluster):
    cluster.provision("v5e-16", capacity="spot")
    cluster.provision("v5e-16", 2)
    assert [pool.config.spot for pool in google.pools.values()] == [True, True]


def test_plan_and_bad_options_create_nothing(google, cluster):
    assert cluster.plan("tpu7x-32", 2).gcloud.count("node-pools create") == 2
    for options in ({"zone": "europe-west4-a"}, {"capacity": "reservation:none"}, {"pip": 3}, {"capcity": "spot"}):
        with pytest.raises(TpuError):
            cluster.provision("v5e-16", **options)
    assert not creations(google) and not google.policies


def test_interrupted_run_is_finished_by_the_next(google, cluster, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    with google.operations_held(), monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tpu_nb._backends.gke.provisioning.time", type("Clock", (), {"sleep": interrupt}))
        cluster.provision("v5e-16", 2)
    assert [pool.status.name for pool in google.pools.values()] == ["PROVISIONING"] * 2
    cluster.provision("v5e-16", 2)
    assert [pool.status.name for pool in google.pools.values()] == ["RUNNING"] * 2 and creations(google) == 2


@pytest.mark.parametrize(
    ("ending", "words"), [("error", "GKE reports an error"), ("stockout", "out of stock"), ("quota", "lacks quota")]
)
def test_one_pool_of_two_fails(google, cluster, ending, words):
    google.next_operation(ending, pool="-1$")
    with pytest.raises(SliceUnavailable, match=rf"(?s){words}.*Google says.*left: \S+-0 \(made\), \S+-1 \(failed\)"):
        cluster.provision("v5e-16", 2, scale_to_zero=False)
    cluster.provision("v5e-16", 2, scale_to_zero=False)
    assert [pool.status.name for pool in google.pools.values()] == ["RUNNING"] * 2 and creations(google) == 3


def test_queued_request_is_waited_for(google, cluster, capsys):
    google.next_operation("queued")
    provisioning = in_background(cluster.provision, "v5e-16", scale_to_zero=False)
    eventually(lambda: "The request stays queued" in capsys.readouterr().err)
    google.restock()
    assert provisioning.result(30) and creations(google) == 1


@pytest.mark.parametrize("refusal", REFUSALS)
def test_another_operation_is_waited_for(google, cluster, capsys, refusal):
    google.container.operations.refusal = refusal
    with google.other_operation():
        provisioning = in_background(cluster.provision, "v5e-16")
        eventually(lambda: "another operation on the cluster" in capsys.readouterr().err)
    assert provisioning.result(30) and len(google.pools) == 1


def test_more_pools_than_may_change_at_once_are_all_made(google, monkeypatch):
    monkeypatch.setattr("tpu_nb._backends.google._RETRIES", 0)
    google.container.operations.most_at_once = 2
    tpu_nb.connect(google.target).provision("v5e-16", 5)
    assert [pool.status.name for pool in google.pools.values()] == ["RUNNING"] * 5
    assert creations(google) > 5  # some were refused


def test_a_pool_that_was_resized_to_nothing_does_not_fit(google, cluster):
    cluster.provision("v5e-16", scale_to_zero=False)
    assert "create" not in cluster.plan("v5e-16").gcloud
    google.emptied.update(google.pools)
    assert "node-pools create" in cluster.plan("v5e-16").gcloud


def test_a_plan_says_the_price_and_warns_of_quota(google, cluster, capsys):
    google.regional_quotas["us-west4"] = {"TPU_LITE_PODSLICE_V5": 16}
    assert "price of the day" in (text := str(cluster.plan("v5e-16", 2, capacity="spot"))) and "quota" not in text
    cluster.provision("v5e-16", 2)
    said = capsys.readouterr().out
    assert "$38.40 an hour" in said and "is 16 chips, and this needs 32" in said and len(google.pools) == 2


def test_a_bucket_that_is_not_there_is_refused_before_any_node_is_asked_for(cluster):
    with pytest.raises(SliceUnavailable, match="There is no bucket gs://typo"):
        cluster.slice("v5e-16", storage="gs://typo", workdir=None).submit("pass")


def test_a_list_is_refused_where_gke_would_never_make_its_pools(google, cluster):
    google.cluster.current_master_version = "1.33.2-gke.100"
    with pytest.raises(SliceUnavailable, match=r"1\.33\.3-gke\.1136000 or node auto-provisioning"):
        cluster.provision("v5e-16", capacity=["spot", "on-demand"])


@pytest.mark.parametrize("account", ["default", "nodes@test-project.iam.gserviceaccount.com"])
def test_check_asks_whether_the_user_may_act_as_the_nodes_account(google, cluster, account):
    def check():
        return next(it for it in cluster.check() if it.name == "IAM for the nodes' account")

    google.cluster.node_pools[0].config.service_account = account
    email = account.replace("default", "123456789012-compute@developer.gserviceaccount.com")
    assert check().ok
    google.denied.add("iam.serviceAccounts.actAs")
    assert check().ok is False and f"add-iam-policy-binding {email}" in check().cure
    google.may_act_as.add(email)
    assert check().ok


def test_expiry_throttling_and_outages_double_nothing(google, cluster):
    google.expire_tokens()
    google.fail_next("GET", "/clusters/research$", 429, times=2)
    google.fail_next("POST", "/nodePools$", 503, after=True)
    cluster.provision("v5e-16")
    google.fail_next("GET", "/operations/", 500, times=5)
    cluster.provision("v5e-16", 2)
    assert [pool.status.name for pool in google.pools.values()] == ["RUNNING"] * 2 and google.tokens_issued == 2


def test_user_who_may_not_create_is_pointed_to_the_plan(google, cluster):
    google.denied.add("container.clusters.update")
    with pytest.raises(TpuError, match=r"(?s)roles/container.clusterAdmin.*cluster.plan.*No node pool was left"):
        cluster.provision("v5e-16")


def test_check_gives_each_cure(google, cluster):
    google.denied.add("logging.logEntries.list")
    google.cluster.addons_config.gcs_fuse_csi_driver_config.enabled = False
    google.cluster.current_master_version = "1.32.9-gke.100"
    cures = {check.name: check.cure for check in cluster.check() if check.ok is False}
    assert "roles/logging.viewer" in cures["IAM for logs of pods that are gone"]
    assert "GcsFuseCsiDriver=ENABLED" in cures["Cloud Storage FUSE"]
    assert "--cluster-version=1.36.0-gke.3712000" in cures["GKE version"]
    assert "Cannot reach" in cures["Kubernetes API"] and "IAM for provision" not in cures
    with pytest.raises(SliceUnavailable, match="GcsFuseCsiDriver=ENABLED"):
        cluster.slice("v5e-16", storage="gs://bucket", workdir=None).submit("pass")


class TestSharedClusters:
    BLOCK = "reservation:r/reservationBlocks/b"

    def test_cubes_are_made_once_the_cluster_can_slice_them(self, google):
        google.add_reservation("r")

        def provision(shape="tpu7x-4x4x8", count=1, **options):
            options = {"capacity": self.BLOCK, "dynamic_slicing": True, "workdir": None} | options
            return tpu_nb.connect(google.target).provision(shape, count, **options)

        google.cluster.current_master_version = "1.35.2-gke.1842000"
        with pytest.raises(TpuError, match="Only tpu7x"):
            provision("v5p-4x4x8")
        with pytest.raises(SliceUnavailable, match=r"below 4x4x4 from 1\.36"):
            provision("tpu7x-2x2x2")
        with pytest.raises(SliceUnavailable, match="--enable-slice-controller"):
            provision()
        google.cluster.addons_config.slice_controller_config.enabled = True
        with pytest.raises(TpuError, match="Name the block"):
            provision(capacity="reservation:r")
        assert not google.pools
        provision()
        [policy] = google.policies.values()
        assert policy.workload_policy.accelerator_topology_mode == "PROVISION_ONLY"
        sizes = [(pool.initial_node_count, pool.autoscaling.enabled) for pool in google.pools.values()]
        assert sizes == [(16, False)] * 2
        provision("tpu7x-4x4x4", 2, dynamic_slicing=None, capacity=None)  # the cubes are recognised, and suffice
        assert creations(google) == 2

    def test_flex_start_with_a_queue_is_queued_provisioning(self, google, cluster):
        options = {"capacity": "flex-start", "queue": "flex", "workdir": None}
        assert "--enable-queued-provisioning" in cluster.plan("v5e-16", **options).gcloud
        for _ in range(2):
            cluster.provision("v5e-16", **options)
        assert [pool.queued_provisioning.enabled for pool in google.pools.values()] == [True]
