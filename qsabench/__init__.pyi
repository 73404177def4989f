from .base.errors import InputError as InputError
from .capture.capture import Capture as Capture
from .capture.load import load_capture as load_capture
from .capture.record import record as record
from .capture.save import save_capture as save_capture
from .case.benchmark import benchmark as benchmark
from .case.case import Candidate as Candidate
from .case.case import Case as Case
from .case.case import Deferred as Deferred
from .case.case import Fastest as Fastest
from .case.case import Skip as Skip
from .case.space import Space as Space
from .case.tolerance import Tolerance as Tolerance
from .checks.selection import picked_scores as picked_scores
from .models.one_module import module_case as module_case
from .models.variant import replace_modules as replace_modules
from .result.read import read_result as read_result
from .result.schema import Result as Result
from .result.trial import Trial as Trial
from .tables.lookup import Pick as Pick
from .tables.lookup import lookup as lookup
from .tables.platforms import platform_name as platform_name
from .tables.read import read_table as read_table
from .tables.table import Table as Table
from .tables.write import write_table as write_table
from .trial.measure import measure as measure

__version__: str
