"""What `trl-shaping check` prints."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def show(table: "pd.DataFrame") -> None:
    import torch.distributed as dist

    if table.attrs["is_main_process"]:
        print("\n" + ", ".join(f"{name} {value}" for name, value in table.attrs["machine"].items()))
        width = max(map(len, table["check"]))
        for row in table.itertuples():
            print(f"{row.check:<{width}}  {row.result:<13}  {row.detail}", flush=True)
    if dist.is_initialized():
        # The launcher stops every rank once one has failed, so none may exit before the table is printed.
        dist.barrier()
        dist.destroy_process_group()
    if (table["result"] == "fail").any():
        raise SystemExit(1)
